"""Whether a scenario file can run on an engine. One that cannot is never the engine's failure."""

from collections.abc import Iterable, Iterator

from vllm_spyre_tests._data.constraints import problem_with
from vllm_spyre_tests._data.errors import UsageError
from vllm_spyre_tests._data.scenarios import Request, Scenario
from vllm_spyre_tests._data.terms import Capability
from vllm_spyre_tests._reference.client import NoReference, Reference
from vllm_spyre_tests._runs.host import EngineHost
from vllm_spyre_tests._runs.targets import Target

_ID_FIELDS = (
    "prompt",
    "logit_bias",
    "stop_token_ids",
    "allowed_token_ids",
    "encoder_prompt",
    "decoder_prompt",
)
_NOT_FOR_DECODERS = ("encoder_prompt", "decoder_prompt", "text_pair")
_NO_SEED = (None, -1)
_MAX_LOGPROBS = 20
"""vLLM's default."""


def refuse_invalid(host: EngineHost, selected: Iterable[Target]) -> None:
    """A file must suit what it was made for. One from the command line must suit some engine."""
    planned = list(filter(_runs_scenarios, selected))
    for path, scenario in host.settings.scenarios.items():
        targets = [host.own_engines.with_options(target, scenario.engine) for target in planned]
        named = path in host.settings.named_inputs
        suits_none = named and all(_problem(host, target, scenario) for target in targets)
        for target in targets:
            if suits_none or _is_made_for(target, scenario):
                problem = _problem(host, target, scenario)
            elif scenario.model == target.model.id and scenario.mode is None:
                problem = _problem(host, target, scenario, sizes=False)
            else:
                continue
            if problem:
                raise UsageError(f"{path}: this scenario is invalid for {target.id}: {problem}")


def why_skip(host: EngineHost, planned: Target, scenario: Scenario) -> str | None:
    target = host.own_engines.with_options(planned, scenario.engine)
    if target.skip_reason:
        return target.skip_reason
    requests = _to_be_answered(scenario).values()
    lacks = set(Capability) - target.capabilities
    if Capability.STRUCTURED_OUTPUT in lacks and any(r.constraint for r in scenario.requests):
        return "the scenario has structured output, which this backend lacks"
    if Capability.SEEDS in lacks and any(r.seed not in _NO_SEED for r in requests):
        return "the scenario has seeds, which this backend lacks"
    if problem := _problem(host, target, scenario):
        return f"the scenario was not made for this engine: {problem}"
    if target.url and not _is_made_for(target, scenario):
        return next((problem for r in requests for problem in _room_problems(target, r)), None)
    return None


def _runs_scenarios(target: Target) -> bool:
    whole_suite = target.smallest and target.serves != "prompts" and not target.options.label
    usual_door = target.server == bool(target.url)
    return target.setup.kind == "decoder" and whole_suite and usual_door and not target.skip_reason


def _is_made_for(target: Target, scenario: Scenario) -> bool:
    return (
        scenario.model == target.model.id
        and scenario.mode == target.setup.mode
        and scenario.backend in (None, target.backend.name)
    )


def _to_be_answered(scenario: Scenario) -> dict[int, Request]:
    """A request that must be refused is invalid on purpose."""
    return {index: r for index, r in enumerate(scenario.requests) if not r.refused}


def _problem(
    host: EngineHost, target: Target, scenario: Scenario, sizes: bool = True
) -> str | None:
    """The first one. Without `sizes`, only what is wrong for the model on any engine."""
    reference = host.reference(target)
    for index, request in _to_be_answered(scenario).items():
        try:
            problems = list(_model_problems(reference, request))
        except NoReference as error:  # such as a chat template that rejects the messages
            problems = [str(error)]
        if request.images and not target.setup.multimodal:
            problems = ["it has images, and the model takes none"]
        if request.adapter and Capability.LORA not in target.features:
            problems.append("it has an adapter, and engine.engine_args has no enable_lora")
        if request.constraint and (problem := problem_with(request.constraint)):
            problems.append(problem)
        if sizes and not target.url:  # a running server's sizes are not known
            problems += [*_room_problems(target, request), *_logprob_problems(target, request)]
        if problems:
            return f"requests[{index}]: {problems[0]}"
    return None


def _model_problems(reference: Reference, request: Request) -> Iterator[str]:
    vocabulary = reference.vocabulary
    for name in _ID_FIELDS:
        if (largest := max(getattr(request, name) or (), default=0)) >= vocabulary.size:
            yield f"{name} has the id {largest}, beyond the vocabulary of {vocabulary.size}"
    if reference.weights.kind != "decoder":
        return
    for name in _NOT_FOR_DECODERS:
        if getattr(request, name) is not None:
            yield f"a decoder takes no {name}"
    if request.text is not None and reference.encode(request.text) != request.prompt:
        yield "text does not encode to prompt"
    if request.images:
        if (ids := reference.chat(request.messages, request.images)) != request.prompt:
            yield f"messages and images do not encode to prompt, but to {list(ids)}"
    elif request.messages and not vocabulary.has_chat_template:
        yield "it has messages, and the model has no chat template"
    elif request.messages and reference.chat(request.messages) != request.prompt:
        yield "messages do not encode to prompt"


def _room_problems(target: Target, request: Request) -> Iterator[str]:
    length = len(request.prompt)
    if (room := target.room(length)) < request.max_tokens:
        yield (
            f"a prompt of {length} tokens and max_tokens {request.max_tokens} do not fit: "
            f"the engine has room for {max(room, 0)} after it"
        )


def _logprob_problems(target: Target, request: Request) -> Iterator[str]:
    most = target.engine_args.get("max_logprobs", _MAX_LOGPROBS)
    if 0 <= most < (request.logprobs or 0):
        yield f"it asks for {request.logprobs} logprobs, and the engine's max_logprobs is {most}"
