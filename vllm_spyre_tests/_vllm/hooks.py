"""These hooks let the kit's code for a feature, such as LoRA, add to requests and outputs.

A scenario is a list of timed requests. `_features/base.py` lists a feature's other hooks.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from vllm_spyre_tests._records.images import Image
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import Output

HTTP_REQUESTS = {
    "decoder": ("CompletionRequest", "ChatCompletionRequest", "ResponsesRequest"),
    "embedding": ("EmbeddingCompletionRequest",),
    "scoring": ("ScoreTextRequest",),
}
"""vLLM's classes for the bodies of the requests that the kit sends to each kind of model."""


@dataclass(frozen=True)
class Constructor:
    """This stands for an object of vLLM's, `module.name(*arguments, **keywords)`."""

    module: str
    name: str
    arguments: Sequence[Any] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)


def built(value: Any) -> Any:
    """Return `value` as vLLM takes it. Each `Constructor` in it becomes its object, each `Image` a
    data URL, and each `Path` a string.
    """
    match value:
        case Constructor():
            make = getattr(importlib.import_module(value.module), value.name)
            return make(*built(list(value.arguments)), **built(value.keywords))
        case Image():
            return value.data_url()
        case Path():
            return str(value)
        case dict():
            return {key: built(inner) for key, inner in value.items()}
        case list():
            return [built(inner) for inner in value]
    return value


@dataclass(kw_only=True)
class Call:
    """A request on its way to vLLM. Each feature in turn may change it."""

    folder: Path | None
    """This is the model's folder, or None for a server that someone else started."""
    prompt: Any
    """This is text or token ids. Offline it may be any prompt that `LLM.generate` takes."""
    messages: Sequence[Mapping[str, Any]]
    """If there are any messages, they are sent in place of the prompt."""
    params: dict[str, Any]
    """These go to `SamplingParams`, or into the body of the HTTP request."""

    @classmethod
    def of(cls, request: Request, **fields: Any) -> Self:
        """Make the call as it is before any feature has changed it."""
        prompt, params = request.text or list(request.prompt), request.sampling_params()
        return cls(prompt=prompt, messages=request.messages, params=params, **fields)

    def add_extra_fields(self, request: Request) -> None:
        """These come after every feature's changes, since they may take a field away."""
        dropped = {name for name, value in request.extra_fields.items() if value is None}
        self.params = {
            k: v for k, v in (self.params | request.extra_fields).items() if k not in dropped
        }


@dataclass(kw_only=True)
class OfflineCall(Call):
    """A call to `vllm.LLM`. It is plain data, so that a script in `repro/` can make the same call.

    Its messages, parameters and arguments may hold whatever `built` takes.
    """

    prompt_keys: dict[str, Any] = field(default_factory=dict)
    """These are added to vLLM's prompt dictionary."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """These go to `LLMEngine.add_request`."""
    preprocessing: dict[str, Any] | None = None
    """If it is not None, `LLM.generate` or `LLM.chat` prepares the prompt, with these arguments."""

    @property
    def engine_prompt(self) -> Any:
        """The prompt in the form that `LLMEngine.add_request` takes."""
        return {"prompt_token_ids": self.prompt} if type(self.prompt) is list else self.prompt


@dataclass(kw_only=True)
class HttpCall(Call):
    """A call to the OpenAI server."""

    model: str
    headers: dict[str, str] = field(default_factory=dict)
    setup_posts: dict[str, Any] = field(default_factory=dict)
    """Each body here is posted to its path once, before the scenario begins."""


class VllmHooks:
    """A feature's hooks into the calls to vLLM. All but `http` run in the engine's process.

    `offline` also runs in pytest's process, to write a script. There it must not import vLLM, so a
    feature whose hook does that says so in `fits_in_a_script`.
    """

    def offline(self, request: Request, call: OfflineCall) -> None:
        """Add the request's fields that are not plain `SamplingParams` to an offline call."""

    def http(self, request: Request, call: HttpCall) -> None:
        """Add the request's fields that are not plain `SamplingParams` to an HTTP call."""

    def run_offline(
        self, llm: Any, requests: Sequence[Request], heartbeat: Callable[[], None]
    ) -> list[Output] | None:
        """Run a scenario that needs a method such as `LLM.beam_search`, or return None to leave it
        to the kit's loop over `LLMEngine.step`. Call `heartbeat` to show that it has not hung.
        """
        return None

    def observers(self, stepper: Any) -> Sequence[Any]:
        """Make the `StepObserver`s that `stepper`, the kit's loop, calls at each engine step."""
        return ()

    def output_fields(self, request: Request, result: Any) -> dict[str, Any]:
        """Read more fields of `Output` from vLLM's `RequestOutput`."""
        return {}

    def facts(self, config: Any) -> dict[str, Any]:
        """Read more fields of `EngineFacts` from the engine's `VllmConfig`."""
        return {}


def offline_call(request: Request, features: Sequence[VllmHooks], folder: Path) -> OfflineCall:
    call = OfflineCall.of(request, folder=folder)
    for feature in features:
        feature.offline(request, call)
    call.add_extra_fields(request)
    return call


def with_keys(prompt: Any, keys: dict[str, Any]) -> Any:
    """Return a text or a prompt dictionary with more keys, such as `cache_salt`."""
    if not keys:
        return prompt
    return ({"prompt": prompt} if isinstance(prompt, str) else prompt) | keys
