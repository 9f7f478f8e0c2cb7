"""The kit checks that a scenario file suits an engine. A mismatch is never the engine's failure.

A scenario is a list of requests with their timing. The files in the configured `scenarios` folder
run in every batching mode that they suit, and are checked before any engine starts. A file does not
suit an engine if a request, other than one marked `refused`, has any of these:

- an id beyond the model's vocabulary, in any field;
- a prompt and `max_tokens` that do not fit, or more `logprobs` than the engine's `max_logprobs`;
- `text`, `messages` or `images` that do not encode to `prompt`;
- a feature that the engine was not started for, such as a data-parallel rank;
- an invalid regex or schema, or a field that only other kinds of model take.

The run exits with 4 if a file does not suit the model and mode that it names, or if a file from the
command line suits none of the selected engines. A file that names no mode must suit its model,
apart from the limits on length and `logprobs`. A file skips on any other engine that it does not
suit, and on a backend that lacks seeds or structured output if it uses them. If a file from the
command line skips everywhere, or generates no token, the exit code is 5.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from vllm_spyre_tests._base.errors import NoReference, UsageError
from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._plan.variations import with_options
from vllm_spyre_tests._records.requests import Request, fields_with
from vllm_spyre_tests._records.scenarios import Scenario
from vllm_spyre_tests._records.traits import Trait
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._session.session import Session

_MAX_LOGPROBS = 20
"""This is vLLM's default for `max_logprobs`."""


def refuse_invalid(session: Session, selected: Iterable[EngineSpec]) -> None:
    """Raise `UsageError` if a file does not suit the engine that it was made for.

    A file from the command line must also suit at least one of the selected engines.
    """
    planned = list(filter(_runs_scenarios, selected))
    for path, scenario in session.settings.scenarios.items():
        specs = [spec_for(spec, scenario) for spec in planned]
        named = path in session.settings.named_inputs
        suits_none = named and all(_first_problem(session, spec, scenario) for spec in specs)
        for spec in specs:
            if suits_none or _is_made_for(spec, scenario):
                problem = _first_problem(session, spec, scenario)
            elif scenario.model == spec.model.id and scenario.mode is None:
                problem = _first_problem(session, spec, scenario, sizes=False)
            else:
                continue
            if problem:
                raise UsageError(f"{path}: this scenario is invalid for {spec.id}: {problem}")


def spec_for(planned: EngineSpec, scenario: Scenario) -> EngineSpec:
    """Return the engine that the file asks for. A running server is taken as it is."""
    if scenario.tensor_parallel > 1 and not planned.is_external:
        setup = replace(planned.setup, tensor_parallel=scenario.tensor_parallel)
        planned = replace(planned, setup=setup, executor="mp")
    if scenario.server:
        planned = replace(planned, server=True)
    options = scenario.engine
    if options.shapes == planned.setup.shapes.model_dump(mode="json", exclude_none=True):
        options = options.but(shapes={})  # The file only repeats the planned sizes.
    return with_options(planned, options)


def why_skip(session: Session, planned: EngineSpec, scenario: Scenario) -> str | None:
    spec = spec_for(planned, scenario)
    if spec.skip_reason:
        return spec.skip_reason
    requests = _to_be_answered(scenario).values()
    lacks = set(Capability) - spec.capabilities
    if Capability.STRUCTURED_OUTPUT in lacks and any(r.constraint for r in scenario.requests):
        return "the scenario has structured output, which this backend lacks"
    if Capability.SEEDS in lacks and any(r.seed_of(sample=0) is not None for r in requests):
        return "the scenario has seeds, which this backend lacks"
    if problem := _first_problem(session, spec, scenario):
        return f"the scenario was not made for this engine: {problem}"
    if spec.is_external and not _is_made_for(spec, scenario):
        return next((problem for r in requests for problem in _length_problems(spec, r)), None)
    return None


def _runs_scenarios(spec: EngineSpec) -> bool:
    # The engine has the smallest tensor-parallel size, and no extra options (an empty `label`).
    runs_whole_suite = (
        spec.is_least_parallel and spec.purpose != "long prompts" and not spec.options.label
    )
    uses_default_interface = spec.server == spec.is_external  # offline, or the user's server
    return (
        spec.setup.kind == "decoder"
        and runs_whole_suite
        and uses_default_interface
        and not spec.skip_reason
    )


def _is_made_for(spec: EngineSpec, scenario: Scenario) -> bool:
    return (
        scenario.model == spec.model.id
        and scenario.mode == spec.setup.mode
        and scenario.backend in (None, spec.backend.name)
    )


def _to_be_answered(scenario: Scenario) -> dict[int, Request]:
    """Return the requests by index. Leave out the `refused` ones, which are invalid on purpose."""
    return {index: r for index, r in enumerate(scenario.requests) if not r.refused}


def _first_problem(
    session: Session, spec: EngineSpec, scenario: Scenario, sizes: bool = True
) -> str | None:
    """Return the first reason why the scenario does not suit the engine, or None.

    If `sizes` is false, look only for what is wrong for the model on any engine.
    """
    reference = session.references.of_spec(spec)
    for index, request in _to_be_answered(scenario).items():
        try:
            problems = list(itertools.islice(_model_problems(spec, reference, request), 1))
        except NoReference as error:  # such as a chat template that rejects the messages
            problems = [str(error)]
        if sizes and not spec.is_external:  # A running server's sizes are not known.
            problems += [*_length_problems(spec, request), *_logprob_problems(spec, request)]
        if problems:
            return f"requests[{index}]: {problems[0]}"
    return None


def _model_problems(spec: EngineSpec, reference: Reference, request: Request) -> Iterator[str]:
    vocabulary = reference.vocabulary
    for name in fields_with(Trait.TOKEN_IDS):
        if (largest := max(getattr(request, name) or (), default=0)) >= vocabulary.size:
            yield f"{name} has the id {largest}, beyond the vocabulary of {vocabulary.size}"
    yield from filter(None, (feature.why_invalid(request, spec, reference) for feature in FEATURES))
    if spec.setup.kind == "scoring" and spec.server and request.text_pair is None:
        yield "a server's /score needs text_pair"
    if spec.setup.kind != "decoder" or request.images:
        return
    if request.text_pair is not None:
        yield "a decoder takes no text_pair"
    if request.text is not None and reference.encode(request.text) != request.prompt:
        yield "text does not encode to prompt"
    if request.messages and not vocabulary.has_chat_template:
        yield "it has messages, and the model has no chat template"
    if request.messages and reference.chat(request.messages) != request.prompt:
        yield "messages do not encode to prompt"


def _length_problems(spec: EngineSpec, request: Request) -> Iterator[str]:
    length = len(request.prompt)
    if (room := spec.room(length)) < request.max_tokens:
        yield (
            f"a prompt of {length} tokens and max_tokens {request.max_tokens} do not fit: "
            f"the engine has room for {max(room, 0)} after it"
        )


def _logprob_problems(spec: EngineSpec, request: Request) -> Iterator[str]:
    limit = spec.engine_args.get("max_logprobs", _MAX_LOGPROBS)
    if 0 <= limit < (request.logprobs or 0):
        yield f"it asks for {request.logprobs} logprobs, and the engine's max_logprobs is {limit}"
