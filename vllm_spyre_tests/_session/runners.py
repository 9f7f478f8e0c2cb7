"""The fixtures `hf_runner` and `vllm_runner` run tests that are written in vLLM's own style.

Installing the kit adds both, and a project's own fixtures of those names win. Call either with a
model's name, and use the runner in a `with` block. `vllm_runner` also takes the arguments of
`vllm.LLM`. It uses the first configured backend, with continuous batching, or with chunked prefill
if the backend has no continuous mode. Its arguments or `--vllm-mode` can ask for another mode.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import pytest

from vllm_spyre_tests._base.terms import Mode
from vllm_spyre_tests._config.schema import ModelEntry
from vllm_spyre_tests._config.settings import Settings
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._models import contents, locate
from vllm_spyre_tests._plan.planning import specs_of
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import Output
from vllm_spyre_tests._session.refused_starts import EngineRefused
from vllm_spyre_tests._session.services import Services
from vllm_spyre_tests._session.session import Session

Greedy = list[tuple[list[int], str]]
WithLogprobs = list[tuple[list[int], str, list[dict[int, Any]] | None]]
_DTYPES = {"float": "float32", "half": "float16"}


@dataclass(frozen=True)
class Logprob:
    """A stand-in for vLLM's class of this name."""

    logprob: float
    rank: int


class Runners:
    """This class makes the runners of one pytest run, which share its helper processes."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._services = settings, Services()

    def hf(self, model_name: str, dtype: str = "auto", **options: Any) -> "HfRunner":
        """Return a runner that computes in float32 whatever `dtype` is. `auto_cls` is ignored."""
        return HfRunner(
            *self._open(model_name, "auto", {"trust_remote_code": options.get("trust_remote_code")})
        )

    def vllm(self, model_name: str, dtype: str = "auto", **engine_args: Any) -> "VllmRunner":
        session, spec = self._open(model_name, _DTYPES.get(dtype, dtype), engine_args)
        if spec.skip_reason:
            pytest.skip(spec.skip_reason)
        return VllmRunner(session, spec)

    def close(self) -> None:
        self._services.close()

    def _open(self, name: str, dtype: str, arguments: dict[str, Any]) -> tuple[Session, EngineSpec]:
        """Return a new session, and the offline engine's spec that best fits vLLM's `arguments`."""
        settings, backend = self._settings, self._settings.backends[0]
        name = str(Path(name).absolute()) if contents.config_file(Path(name)).exists() else name
        revision = arguments.pop("revision", None)
        folder = locate.fetch(name, revision, settings.model_dir, weights=False)
        sizes = {"context": "max_model_len", "slots": "max_num_seqs"}
        entry = ModelEntry(
            id=name,
            revision=revision,
            kind=contents.kind(folder),
            trust_remote_code=bool(arguments.pop("trust_remote_code", False)),
            tensor_parallel=(arguments.pop("tensor_parallel_size", 1),),
            executors=(arguments.pop("distributed_executor_backend", None) or "mp",),
            shapes=backend.shapes.but(
                **{k: arguments.pop(v) for k, v in sizes.items() if v in arguments}
            ),
            engine_args=arguments,
        )
        offered = [t for t in specs_of(settings, FEATURES, backend, entry, "model") if not t.server]
        wanted = Mode.CHUNKED if arguments.get("enable_chunked_prefill") else Mode.CONTINUOUS
        wanted = Mode.PREFIX if arguments.get("enable_prefix_caching") else wanted
        spec = max(
            offered,
            key=lambda t: (
                t.setup.mode is wanted,
                t.setup.mode is not Mode.STATIC,
                t.setup.dtype == dtype,
            ),
        )
        if dtype not in ("auto", spec.setup.dtype) and len(backend.dtypes) > 1:
            spec = replace(spec, setup=replace(spec.setup, dtype=dtype))  # type: ignore[arg-type]
        return Session(settings, self._services), replace(spec, purpose="vllm_runner")


class _Runner:
    """The base of both runners, which turns prompts in any of vLLM's forms into requests."""

    def __init__(self, session: Session, spec: EngineSpec) -> None:
        self._engines, self._spec = session.engines, spec
        self._reference = session.references.of_spec(spec)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._engines.stop()

    def _ids(self, prompt: Any) -> tuple[int, ...]:
        if isinstance(prompt, Mapping):
            prompt = prompt.get("prompt_token_ids") or prompt["prompt"]
        return self._reference.encode(prompt) if isinstance(prompt, str) else tuple(prompt)

    def _requests(
        self, prompts: Sequence[Any], max_tokens: int, logprobs: int | None
    ) -> list[Request]:
        fields: dict[str, Any] = {
            "max_tokens": max_tokens,
            "logprobs": logprobs,
            "ignore_eos": False,
        }
        if self._spec.setup.kind != "encoder_decoder":
            return [Request(self._ids(prompt), **fields) for prompt in prompts]
        requests = []
        for pair in prompts:
            explicit = isinstance(pair, Mapping) and "encoder_prompt" in pair
            source, start = (
                (pair["encoder_prompt"], pair["decoder_prompt"]) if explicit else (pair, None)
            )
            given = None if start is None else self._ids(start)
            prompt = self._reference.vocabulary.decoder_prompt(given)
            requests.append(
                Request(prompt, encoder_prompt=self._ids(source), decoder_prompt=given, **fields)
            )
        return requests


class HfRunner(_Runner):
    """What `hf_runner` returns: Hugging Face's model, in float32.

    It decodes greedily, and ignores the penalties, beams and forced tokens of
    `generation_config.json`.
    """

    def generate_greedy(self, prompts: Sequence[Any], max_tokens: int) -> Greedy:
        """Return the ids and the text of each prompt together with its answer.

        An unfinished last character is left out of the text.
        """
        requests = self._requests(prompts, max_tokens, None)
        whole = [[*r.prompt, *self._reference.greedy(r).tokens] for r in requests]
        return [
            (ids, _without_partial_character(self._reference.decode(ids, skip_special=True)))
            for ids in whole
        ]

    def generate_greedy_logprobs_limit(
        self, prompts: Sequence[Any], max_tokens: int, num_logprobs: int
    ) -> WithLogprobs:
        """Return the ids, the text and the top logprobs of each answer."""
        outputs = map(self._reference.greedy, self._requests(prompts, max_tokens, num_logprobs))
        return [(list(out.tokens), out.text, list(out.logprobs or ())) for out in outputs]

    def generate_encoder_decoder_greedy_logprobs_limit(
        self, encoder_decoder_prompts: Sequence[Any], max_tokens: int, num_logprobs: int, **_: Any
    ) -> WithLogprobs:
        """Return the ids, the text and the top logprobs of each answer of an encoder-decoder model.

        With no decoder prompt, the result starts with BOS, as `generate()` does for BART. Pass
        `num_outputs_0_skip_tokens=1` to `check_logprobs_close` for that.
        """
        results: WithLogprobs = []
        for request in self._requests(encoder_decoder_prompts, max_tokens, num_logprobs):
            out = self._reference.greedy(request)
            forced = list(request.prompt[1:]) if request.decoder_prompt is None else []
            logprobs = [*({token: 0.0} for token in forced), *(out.logprobs or ())]
            results.append(([*forced, *out.tokens], out.text, logprobs))
        return results


class VllmRunner(_Runner):
    """What `vllm_runner` returns: an engine in a child process, until the `with` block ends."""

    def generate_greedy(self, prompts: Sequence[Any], max_tokens: int) -> Greedy:
        """Return the ids and the text of each prompt together with its answer.

        An unfinished last character is left out of the text.
        """
        requests = self._requests(prompts, max_tokens, None)
        starts = [self._reference.decode(request.prompt, skip_special=True) for request in requests]
        return [
            ([*request.prompt, *out.tokens], _without_partial_character(start + out.text))
            for request, start, out in zip(requests, starts, self._run(requests), strict=True)
        ]

    def generate_greedy_logprobs(
        self, prompts: Sequence[Any], max_tokens: int, num_logprobs: int
    ) -> WithLogprobs:
        """Return the ids, the text and the top logprobs of each answer."""
        outputs = self._run(self._requests(prompts, max_tokens, num_logprobs))
        return [
            (list(o.tokens), o.text, [_ranked(step) for step in o.logprobs or ()]) for o in outputs
        ]

    def generate_encoder_decoder_greedy_logprobs(
        self, encoder_decoder_prompts: Sequence[Any], max_tokens: int, num_logprobs: int
    ) -> WithLogprobs:
        """Return the ids, the text and the top logprobs of each answer of an encoder-decoder model."""
        return self.generate_greedy_logprobs(encoder_decoder_prompts, max_tokens, num_logprobs)

    def _run(self, requests: Sequence[Request]) -> Sequence[Output]:
        try:
            transcript = self._engines.run(self._spec, requests)
        except EngineRefused as reason:
            pytest.skip(str(reason))
        refusals = [
            out.refusal or out.error for out in transcript.outputs if out.refusal or out.error
        ]
        if transcript.crash or refusals:
            raise RuntimeError(transcript.crash.cause if transcript.crash else refusals[0])
        return transcript.outputs


def _without_partial_character(text: str) -> str:
    """Drop a last character that `max_tokens` cut short, as vLLM does and a tokenizer does not."""
    return text.rstrip("\ufffd")


def _ranked(step: dict[int, float]) -> dict[int, Logprob]:
    best_first = sorted(step, key=lambda token: -step[token])
    return {token: Logprob(step[token], rank) for rank, token in enumerate(best_first, start=1)}
