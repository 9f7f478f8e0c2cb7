"""A failure becomes a script that needs only vLLM.

The script makes the calls that the kit's offline engine made, which are plain data. Every value
goes in as a Python literal. The template leaves out the code that this failure does not need.

A failure has a transcript (the requests and what came back) and findings (what was wrong).
"""

import functools
from pathlib import Path
from typing import Any

import jinja2

from vllm_spyre_tests._base.secrets import without_secrets
from vllm_spyre_tests._base.terms import POOLING_KINDS
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._models import hub
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._processes.containment import CONTAINED
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.verdicts import Judgement
from vllm_spyre_tests._triage.literals import Literals
from vllm_spyre_tests._triage.symptoms import Symptom, symptom_of
from vllm_spyre_tests._vllm import pooling_calls
from vllm_spyre_tests._vllm.arguments import engine_arguments, preparations, with_scratch
from vllm_spyre_tests._vllm.hooks import offline_call, with_keys

_ENDS_THE_SCRIPT = ("start", "crash", "hang", "refusal")
"""A finding of these kinds ends the script by itself, so there is no output to check."""


class Script:
    """The script for one failed transcript of an offline engine."""

    def __init__(self, spec: EngineSpec, failure: Judgement, judge: Judge) -> None:
        self._spec, self._failure, self._judge = spec, failure, judge
        self._first = failure.findings[0]
        self._requests = [
            request.but(extra_fields=without_secrets(request.extra_fields))
            for request in (() if self._first.kind == "start" else failure.transcript.requests)
        ]
        self._pools = spec.setup.kind in POOLING_KINDS

    @property
    def shows_the_fault(self) -> bool:
        """True if a script can show the fault.

        A script checks no scheduling, KV cache, metrics or distributions.
        """
        # Ray contacts other hosts unless the kit itself starts the cluster.
        if self._spec.uses_ray:
            return False
        if not all(feature.fits_in_a_script(self._spec, self._requests) for feature in FEATURES):
            return False
        return self._first.kind in _ENDS_THE_SCRIPT or bool(self._symptom)

    def source(self, literals: Literals) -> str:
        """Return the script's text. `literals` notes the files that must lie beside it."""
        spec, symptom = self._spec, self._symptom
        requests = [] if self._pools else literals.of([*map(self._request, self._requests)])
        calls = literals.of(self._pooling_calls()) if self._pools else []
        arguments, environment = self._start()
        templates = jinja2.Environment(
            trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
        )
        templates.filters["after"] = Literals.after
        template = Path(__file__).with_name("script.py.jinja").read_text("utf-8")
        return templates.from_string(template).render(
            finding=self._first.message,
            environment=literals.of(environment),
            engine=literals.of(arguments),
            patience={"start": spec.start_timeout, "step": spec.step_timeout},
            requests=requests,
            calls=calls,
            imports=sorted(literals.imports),
            symptom=symptom and symptom.name,
            wrong=symptom and literals.of(symptom.values),
            has_images=bool(literals.images),
            has_chats=any("messages" in request for request in requests),
            has_aborts=any("aborted_at" in request for request in requests),
            has_refusals=any(request.refused for request in self._requests),
            new_tensors=self._new_tensors,
        )

    def _start(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the arguments of `LLM` and the environment, with each folder as a `Path`."""
        spec, model, folder = self._spec, self._spec.model, self._spec.folder
        arguments = with_scratch(without_secrets(engine_arguments(spec)), Path())
        # `CONTAINED` has the variables that keep vLLM on loopback and turn off its telemetry.
        contained = {k: v for k, v in CONTAINED.items() if not k.startswith("RAY_")}
        environment = contained | with_scratch(without_secrets(spec.environment), Path())
        environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        if preparations(spec, Path())["forks_with_images"]:
            # vLLM processes an image before it forks its workers, which would hang on the threads.
            environment["OMP_NUM_THREADS"] = "1"
        if spec.hub_cache:
            environment["HF_HUB_CACHE"] = spec.hub_cache
        elif spec.options.saved_as:
            arguments["model"] = Path(arguments["model"])
        elif hub.is_snapshot(folder):
            arguments |= {"model": model.id, "revision": model.revision}
            del environment["HF_HUB_OFFLINE"]
        if arguments["model"] == str(folder):
            arguments["model"] = folder
        if draft := (drafter := arguments.get("speculative_config") or {}).get("model"):
            arguments["speculative_config"] = drafter | {"model": Path(draft)}
        return arguments, environment

    @property
    def _new_tensors(self) -> str | None:
        """What `torch.empty` gave in the engine that failed, if the kit changed that."""
        if self._spec.options.zeroed_memory:
            return "zero"
        return "nan" if preparations(self._spec, Path())["forks_with_images"] else None

    def _request(self, request: Request) -> dict[str, Any]:
        """Return a request's timing, and what the offline engine was given for it."""
        call = offline_call(request, FEATURES, self._spec.folder)
        listed: dict[str, Any] = {"phase": request.phase, "arrives_at": request.arrives_at}
        listed |= request.model_dump(include={"aborted_at", "refused"}, exclude_defaults=True)
        optional: dict[str, Any] = {"arguments": call.arguments}
        if call.messages:
            listed["messages"] = list(call.messages)
            optional |= {"chat_options": call.preprocessing, "prompt_keys": call.prompt_keys}
        else:
            listed["prompt"] = with_keys(call.engine_prompt, call.prompt_keys)
        listed["params"] = call.params
        return listed | {name: value for name, value in optional.items() if value}

    def _pooling_calls(self) -> list[dict[str, Any]]:
        calls = pooling_calls.calls_for(self._spec.setup.kind, self._requests)
        return [{name: value for name, value in vars(call).items() if value} for call in calls]

    @functools.cached_property
    def _symptom(self) -> Symptom | None:
        if self._first.kind in _ENDS_THE_SCRIPT:
            return None
        symptom = symptom_of(self._failure, self._judge)
        # A pooling model has no tokens, text or finish reason to compare.
        return None if symptom and symptom.name == "output" and self._pools else symptom
