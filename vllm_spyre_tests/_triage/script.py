"""A failure becomes a script that needs only vLLM. Every value goes in as a Python literal.

A failure has a transcript (the requests and what came back) and findings (what was wrong).
"""

import functools
import pprint
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm_spyre_tests._base.secrets import without_secrets
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge.evidence import prompt_as_answer
from vllm_spyre_tests._judge.limits import SINGLE_LOGPROB_FACTOR
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._models import hub
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._processes.containment import CONTAINED
from vllm_spyre_tests._records.findings import Finding
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import Output
from vllm_spyre_tests._records.verdicts import Judgement
from vllm_spyre_tests._vllm.arguments import engine_arguments, with_scratch

_ENDS_THE_SCRIPT = ("start", "crash", "hang", "refusal")
"""A finding of these kinds ends the script by itself, so there is no output to check."""
_IN_THE_OUTPUT = ("length", "finish", "text", "output.missing", "output.abort")
"""A finding of these kinds or codes shows in an output's tokens, text or finish reason."""


class Script:
    """The script for one failed transcript of an offline decoder."""

    def __init__(self, spec: EngineSpec, failure: Judgement, judge: Judge) -> None:
        self._spec, self._failure, self._judge = spec, failure, judge
        self._requests = failure.transcript.requests

    @property
    def shows_the_fault(self) -> bool:
        """True if a script can show the fault.

        A script sends token ids. It checks no scheduling, KV cache, metrics or distributions.
        """
        spec, requests = self._spec, self._requests
        # Ray contacts other hosts unless the kit itself starts the cluster.
        if spec.setup.kind != "decoder" or spec.uses_ray:
            return False
        if not all(feature.fits_in_a_script(spec, requests) for feature in FEATURES):
            return False
        return self._failure.findings[0].kind in _ENDS_THE_SCRIPT or bool(self._symptom)

    def source(self, path_of: Callable[[Path], str]) -> str:
        """Return the script's text. `path_of` gives the path by which it finds a folder."""
        spec, model, folder = self._spec, self._spec.model, self._spec.folder
        arguments = with_scratch(without_secrets(engine_arguments(spec)), Path())
        # `CONTAINED` has the variables that keep vLLM on loopback and turn off its telemetry.
        contained = {k: v for k, v in CONTAINED.items() if not k.startswith("RAY_")}
        environment = contained | with_scratch(without_secrets(spec.environment), Path())
        if spec.hub_cache:
            environment["HF_HUB_CACHE"] = path_of(spec.hub_cache)
        elif spec.options.saved_as:
            arguments["model"] = path_of(Path(arguments["model"]))
        elif hub.is_snapshot(folder):
            arguments |= {"model": model.id, "revision": model.revision}
            del environment["HF_HUB_OFFLINE"]
        if arguments["model"] == str(folder):
            arguments["model"] = path_of(folder)
        if draft := (drafter := arguments.get("speculative_config") or {}).get("model"):
            arguments["speculative_config"] = drafter | {"model": path_of(Path(draft))}
        fields = {"phase", "arrives_at", "aborted_at", "cache_salt", "refused"}
        values = {
            "FINDING": self._failure.findings[0].message,
            "ENVIRONMENT": environment | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
            "ENGINE": arguments,
            "PATIENCE": {"start": spec.start_timeout, "step": spec.step_timeout},
            "REQUESTS": [
                request.model_dump(include=fields)
                | {"prompt": list(request.prompt), "params": request.sampling_params()}
                | {"objects": self._objects(request, path_of)}
                for request in self._requests
            ],
            "WRONG": self._symptom,
        }
        literals = [
            f"{name} = {pprint.pformat(value, width=100, compact=True, sort_dicts=False)}"
            for name, value in values.items()
        ]
        template = Path(__file__).with_name("script.py.txt").read_text("utf-8")
        return template.replace("# VALUES", "\n".join(literals), 1)

    def _objects(self, request: Request, path_of: Callable[[Path], str]) -> dict[str, Any]:
        """Return the constructor and its arguments for each object that the request needs."""
        return {
            name: (constructor.path, constructor.arguments)
            for feature in FEATURES
            for name, constructor in feature.script_arguments(request, self._spec, path_of).items()
        }

    @functools.cached_property
    def _symptom(self) -> dict[str, Any] | None:
        """The script looks for this. If unseeded, only logprobs before any sampling count."""
        first = self._failure.findings[0]
        for output in self._failure.transcript.outputs:
            request = self._requests[output.request]
            if first.request is None or (output.request, output.sample) == (
                first.request,
                first.sample,
            ):
                is_unseeded = request.is_unseeded
                if symptom := self._symptom_in(request, output, first, is_unseeded):
                    return {"request": output.request, "sample": output.sample, **symptom}
        return None

    def _symptom_in(
        self, request: Request, output: Output, finding: Finding, is_unseeded: bool
    ) -> dict[str, Any] | None:
        """Return how a script would recognize the finding in this output, or None if it cannot."""
        judge = self._judge
        # A `relative` limit is on a token's root mean square error, and one logprob may err more.
        limit = judge.limits.effective_logprob_limit * (
            SINGLE_LOGPROB_FACTOR if judge.limits.relative else 1
        )
        if finding.code == "logprob.prompt" and output.prompt_logprobs:
            first_token, rest_as_output = prompt_as_answer(request, output)
            return self._logprob_symptom(first_token, rest_as_output, limit, "in the prompt")
        if finding.kind == "logprob":
            first_only = output.but(tokens=output.tokens[:1], logprobs=(output.logprobs or ())[:1])
            return self._logprob_symptom(
                request, first_only if is_unseeded else output, limit, "generated"
            )
        if is_unseeded:
            return None
        if finding.code == "token.pick" and finding.position is not None:
            return {"bad_tokens": list(output.tokens[: finding.position + 1])}
        if {finding.kind, finding.code} & {*_IN_THE_OUTPUT} and finding.request is not None:
            return {"bad_output": [list(output.tokens), output.text, output.finish_reason]}
        return None

    def _logprob_symptom(
        self, request: Request, output: Output, limit: float, where: str
    ) -> dict[str, Any] | None:
        """Return the expected logprobs at the first token where a single value exceeds `limit`."""
        if not output.tokens:
            return None
        expected = self._judge.expected(request, output).tokens
        for at, (got, right) in enumerate(zip(output.logprobs or (), expected, strict=False)):
            if any(not abs(got[t] - right.logprobs.get(t, got[t])) <= limit for t in got):
                after = list(output.tokens[:at])
                return {"where": where, "after": after, "logprobs": right.logprobs, "limit": limit}
        return None
