"""Plan the engines that a run covers: backend x mode x model, and their variants.

A mode is a way of batching, such as chunked prefill. An engine's shapes are its sizes, such as
context (`max_model_len`) and chunk (`max_num_batched_tokens`).
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._backends.base import Backend
from vllm_spyre_tests._backends.core import EngineSetup
from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.packages import installed_version
from vllm_spyre_tests._base.terms import (
    Capability,
    Executor,
    Precision,
    Shapes,
)
from vllm_spyre_tests._config.models import Model
from vllm_spyre_tests._config.prompt_entries import Conversation
from vllm_spyre_tests._config.schema import ModelEntry
from vllm_spyre_tests._config.settings import Settings, claimed_decoders
from vllm_spyre_tests._models import by_type, contents, hub, locate, miniature
from vllm_spyre_tests._plan.combinations import combine
from vllm_spyre_tests._plan.external import ExternalServer
from vllm_spyre_tests._plan.spec import Axes, Checkpoint, EngineHooks, EngineSpec
from vllm_spyre_tests._plan.targets import PluginSource, Target
from vllm_spyre_tests._plan.variations import with_sizes_from_arguments
from vllm_spyre_tests._records.coverage import Combinations

MAX_ANSWER_TOKENS = 20
"""At most this many tokens are generated for each of the user's own prompts."""
_SPECIAL_TOKENS = 4
"""A tokenizer is taken to add at most this many special tokens to a prompt."""
_TEMPLATE_TOKENS = 64
"""A chat template gets this many tokens for each message, and for one more that it may add."""
_PROMPTS_PER_TEST = 16
_HYBRID_CHUNK_FACTOR = 2
_USUAL_CONTEXT, _CONTEXT_WITH_IMAGES = 2048, 4096


def plan(settings: Settings, features: Sequence[EngineHooks]) -> list[EngineSpec]:
    """Return the engines that the settings ask for, including those that will skip."""
    backends = settings.backends[:1] if settings.base_url else settings.backends
    specs: list[EngineSpec] = []
    for backend in backends:
        models = settings.models(backend)
        for model, name in zip(models, _short_names([m.entry for m in models]), strict=True):
            for spec in specs_of(settings, features, backend, model.entry, name):
                specs += _with_room_for_prompts(settings, _with_origin(spec, model))
        if settings.sweep and not (
            settings.named_models or settings.base_url or backend.unavailable()
        ):
            specs += _sweep(settings, features, backend)
    for spec in specs:
        if spec.starts and (problem := spec.backend.shape_problem(spec.setup)):
            raise UsageError(f"the shapes of {spec.model.id} on {spec.backend.name}: {problem}")
    return specs


def _sweep(
    settings: Settings, features: Sequence[EngineHooks], backend: Backend
) -> Iterator[EngineSpec]:
    """Yield one offline engine for each architecture that the backend claims."""
    names = [*map(by_type.name_of, sorted(claimed_decoders(backend)))]
    # The usual tiny model of a hybrid may have only attention layers. An alias names one that also
    # has recurrent layers.
    hybrids = claimed_decoders(backend, recurrent=True)
    names += [name for name, meant in by_type.rules()["aliases"].items() if meant in hybrids]
    available = [name for name in names if name in locate.BUILT_IN or locate.type_of(name)]
    for model in settings.as_if_named(backend, available) if available else ():
        entry = model.entry.but(kind="decoder", tests="sweep", tensor_parallel=[1])
        made = specs_of(settings, features, backend, entry, f"sweep-{entry.name or entry.id}")
        yield from (spec for spec in made if not (spec.server or spec.in_extra_dtype))


def whole_plan(
    specs: Sequence[EngineSpec], settings: Settings
) -> tuple[list[Target], list[Combinations]]:
    """Return the targets of a pytest run, and the description of each backend's covering array.

    The targets are the planned engines, the other engines of the arrays, and each plugin's source.
    """
    if settings.base_url:
        return list(specs), []
    engines, arrays = {spec: spec for spec in specs}, []
    sources: list[Target] = []
    for backend in settings.backends:
        planned = [spec for spec in specs if spec.backend is backend]
        rehearsals = list(_rehearsals(planned, settings))
        combined, array = combine([*planned, *_in_other_modes(planned), *rehearsals])
        engines |= {spec: spec for spec in combined}
        arrays += [array] if array else []
        if backend.plugin != "vllm":
            sources.append(PluginSource(backend=backend, settings=settings))
        for rehearsal in rehearsals[:1]:
            sources.append(
                PluginSource(backend=rehearsal.backend, settings=settings, purpose="rehearsal")
            )
    return [*engines.values(), *sources], arrays


def _in_other_modes(planned: Sequence[EngineSpec]) -> Iterator[EngineSpec]:
    """Yield the engines of the zoo in the modes that only the covering array has for it."""
    for spec in {spec.short_name: spec for spec in planned if spec.starts}.values():
        if spec.model.tests == "architecture":
            settings, name = spec.settings, spec.short_name
            for other in specs_of(settings, spec.features, spec.backend, spec.model, name, True):
                if other.setup.mode not in spec.axes.modes:
                    yield replace(other, purpose="combination", model_origin=spec.model_origin)


def _rehearsals(planned: Sequence[EngineSpec], settings: Settings) -> Iterator[EngineSpec]:
    """Yield the engines on which a default run on CPU may run the generated models' device code."""
    chosen = settings.named_models or settings.modes or settings.backend_origin != "default"
    if chosen or any(backend.hardware != "cpu" for backend in settings.backends):
        return
    for spec in {spec.short_name: spec for spec in planned if spec.starts}.values():
        if spec.backend.rehearsed_by and spec.is_generated:
            backend = registry.load(spec.backend.rehearsed_by)
            made = specs_of(settings, spec.features, backend, spec.model, spec.short_name, True)
            yield from (replace(s, purpose="rehearsal", model_origin="adjusted") for s in made)


def engines_among(targets: Iterable[Target]) -> list[EngineSpec]:
    return [target for target in targets if isinstance(target, EngineSpec)]


def _with_origin(spec: EngineSpec, model: Model) -> EngineSpec:
    """Record in the spec who chose its model.

    The configuration's `precision` says what format the engine really rounds to. An FP8 or int8
    model rounds to that, so it drops a `precision` that it only inherits from `[hardware.NAME]`. Such
    inherited keys are in `model.general`.
    """
    if spec.checkpoint.rounds_to and "precision" in model.general:
        spec = replace(spec, model=spec.model.but(precision=None))
    return replace(spec, model_origin=model.origin)


def _max_prompt_tokens(prompt: str) -> int:
    """Estimate a prompt's tokens from above.

    Nothing is tokenised yet, so each byte counts as one.
    """
    messages = len(prompt.messages) + 1 if isinstance(prompt, Conversation) else 0
    return len(prompt.encode()) + _SPECIAL_TOKENS + messages * _TEMPLATE_TOKENS


def prompt_batches(prompts: Sequence[str], specs: Sequence[EngineSpec]) -> Iterator[list[int]]:
    """Yield the indices of the user's prompts, in one list for each test.

    A prompt that may be too long for some model is alone, so that the others are still judged.
    """
    decoders = (spec for spec in specs if spec.setup.kind == "decoder" and not spec.skip_reason)
    longest_by_engine: dict[str, int] = {}
    for spec in decoders if prompts else ():
        name = f"{spec.backend.name} {spec.setup.mode} {spec.short_name}"
        longest_by_engine[name] = max(longest_by_engine.get(name, 0), spec.longest_prompt())
    surely_fits = min(longest_by_engine.values(), default=0)
    for fits, group in itertools.groupby(
        range(len(prompts)), lambda number: _max_prompt_tokens(prompts[number]) <= surely_fits
    ):
        numbers, size = list(group), _PROMPTS_PER_TEST if fits else 1
        yield from (numbers[start : start + size] for start in range(0, len(numbers), size))


def _with_room_for_prompts(settings: Settings, spec: EngineSpec) -> list[EngineSpec]:
    """Return the engine, and also a larger one if the user's prompts might not fit its shapes."""
    setup, model = spec.setup, spec.model
    if (
        not settings.prompts
        or not spec.starts
        or setup.kind != "decoder"
        or spec.server
        or not spec.is_least_parallel
    ):
        return [spec]
    longest = max(map(_max_prompt_tokens, settings.prompts))
    if spec.backend.room(setup, longest) >= MAX_ANSWER_TOKENS:
        return [spec]
    folder = locate.fetch(model.id, model.revision, settings.model_dir, weights=False)
    max_context = contents.context_limit(folder) or _USUAL_CONTEXT
    block = setup.shapes.block
    spare = math.ceil(MAX_ANSWER_TOKENS / block) * block
    length = min(math.ceil(longest / block), (max_context - spare) // block) * block
    shapes = setup.shapes.but(
        context=max(setup.shapes.context, length + spare), warmup=[(length, MAX_ANSWER_TOKENS, 2)]
    )
    grown = replace(spec, setup=replace(setup, shapes=shapes), purpose="long prompts")
    return [replace(spec, purpose="the suite"), grown]


def shapes_of(backend: Backend, entry: ModelEntry) -> Shapes:
    return _as_configured(backend.shapes, entry)


def _as_configured(shapes: Shapes, entry: ModelEntry) -> Shapes:
    return shapes.but(**{k: getattr(entry.shapes, k) for k in entry.shapes.model_fields_set})


def _registered_setups(
    backend: Backend, entry: ModelEntry, folder: Path, setups: list[EngineSetup]
) -> list[EngineSetup]:
    """Return the setups for which the plugin registers shapes of this model, with those shapes."""
    config, found = contents.config(folder), []
    for setup in setups:
        if shapes := backend.registered_shapes(setup, entry.id, config):
            found.append(replace(setup, shapes=_as_configured(shapes, entry)))
    if not found:
        modes = ", ".join(dict.fromkeys(setup.mode for setup in setups))
        raise UsageError(
            f"{entry.id} has registered_shapes, but {backend.plugin} registers none for it "
            f"(modes: {modes}; tensor_parallel: {list(entry.tensor_parallel)}). Give `shapes` instead"
        )
    return found


def _short_names(entries: list[ModelEntry]) -> Iterator[str]:
    """Yield each model's part of a test's id. A name that repeats gets a number."""
    seen: Counter[str] = Counter()
    for entry in entries:
        last = entry.id.rstrip("/").rpartition("/")[2]
        last = (prefix := locate.prefix_of(entry.id)) + last.removeprefix(prefix)
        name = entry.name or re.sub(r"[^\w.-]", "_", last, flags=re.ASCII)
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}.{seen[name]}"


def _folder_to_read(settings: Settings, backend: Backend, entry: ModelEntry) -> Path | None:
    """Return the folder with the model's small files, or None if the plan does without them.

    The plan depends on those files, so they are downloaded, unless the model is in the kit's own
    list. Offline, a model that is not on disk is planned by its `kind`, and refused if it is
    selected.
    """
    if backend.unavailable() and not settings.base_url:
        return None
    if entry.kind and locate.type_of(entry.id, settings.model_dir):
        return None  # a generated model is made only if it is selected
    if entry.kind is None or entry.registered_shapes:
        return locate.fetch(entry.id, entry.revision, settings.model_dir, weights=False)
    if entry.id in locate.BUILT_IN:
        return locate.on_disk(entry.id, None, None)
    if entry.id in settings.default_models and backend.runs_by_default:
        return None  # Their files would not change this backend's plan, and reading takes a second.
    if entry.id in settings.shipped_models or hub.offline():
        return locate.on_disk(entry.id, entry.revision, settings.model_dir)
    return locate.fetch(entry.id, entry.revision, settings.model_dir, False, entry.kind)


def _context_for(folder: Path, shapes: Shapes) -> int:
    """Return a context that holds an image of a few tiles, within the model's own limit."""
    context = shapes.context
    if 2 * contents.image_patches(folder) > context:
        context = max(context, _CONTEXT_WITH_IMAGES)
    max_context = (contents.context_limit(folder) or 0) // shapes.block * shapes.block
    return min(context, max_context or context)


def _executors(entry: ModelEntry) -> list[Executor]:
    """Return the model's executors.

    Ray stays only if it is installed, or is the only one listed.
    """
    listed = list(dict.fromkeys(entry.executors))
    return [name for name in listed if name != "ray" or installed_version("ray")] or listed


def specs_of(
    settings: Settings,
    features: Sequence[EngineHooks],
    backend: Backend,
    entry: ModelEntry,
    name: str,
    in_every_mode: bool = False,
) -> Iterator[EngineSpec]:
    """Yield one model's engines on one backend: each mode, dtype and size, offline and as a server.

    A model that gets only the tests of its architecture has the last mode alone, unless
    `in_every_mode` is given.
    """
    kind, quantized = entry.kind or "decoder", "quantized" in entry.marks
    shapes, float32_weights = shapes_of(backend, entry), False
    # These hold until the model's files are here.
    rounds_to: Precision | None = "float8" if quantized else None
    multimodal = False
    architecture = locate.type_of(entry.id, settings.model_dir) or ""
    recurrent = by_type.is_recurrent(architecture)
    experts = bool(architecture) and by_type.has_experts(architecture)
    if architecture:
        float32_weights, multimodal = True, by_type.takes_images(architecture)
    if folder := _folder_to_read(settings, backend, entry):
        architecture = contents.architecture(folder)
        recurrent = by_type.is_recurrent(architecture) and not contents.only_attends(folder)
        kind, float32_weights = entry.kind or contents.kind(folder), contents.is_float32(folder)
        quantized = quantized or contents.is_quantized(folder)
        rounds_to = contents.quantized_to(contents.config(folder))
        multimodal = contents.takes_images(folder)
        experts = miniature.has_experts(contents.config(folder))
        if "context" not in entry.shapes.model_fields_set:
            shapes = shapes.but(context=_context_for(folder, shapes))
    if recurrent and entry.tests != "sweep" and "chunk" not in entry.shapes.model_fields_set:
        # vLLM widens a block until it holds a recurrent state, and cuts chunks only at its edge.
        shapes = shapes.but(chunk=min(_HYBRID_CHUNK_FACTOR * shapes.chunk, shapes.context))

    modes = list(backend.modes_for(kind))
    modes = [mode for mode in modes if mode in (backend.modes_of(architecture) or modes)] or modes
    if settings.modes:  # a mode that the backend lacks stays in, to be skipped with the reason
        offered = [mode for mode in modes if mode in settings.modes] or settings.modes[:1]
        modes = settings.modes if kind == "decoder" else offered
    elif not in_every_mode and (
        entry.tests in ("architecture", "sweep") or (entry.tests == "startup" and multimodal)
    ):
        # A prefix cache keeps a recurrent state in another way, so such a model gets two modes.
        modes = modes[-2 if recurrent and entry.tests == "architecture" else -1 :]
    usual = backend.dtypes_for(kind, float32_weights)
    usual = [d for d in usual if not quantized or backend.runs_in(Capability.QUANTIZED, d)]
    usual = [d for d in usual if d in (backend.dtypes_of(architecture) or usual)] or usual[:1]
    dtypes = settings.dtypes or entry.dtypes or usual
    sizes = sorted(set(entry.tensor_parallel))
    if settings.base_url:
        modes, dtypes, sizes = modes[:1], dtypes[:1], [1]

    setups = [
        EngineSetup(mode=mode, shapes=shapes, dtype=dtype, kind=kind, tensor_parallel=size)
        for mode, dtype, size in itertools.product(modes, dtypes, sizes)
    ]
    setups = [replace(setup, multimodal=multimodal, recurrent=recurrent) for setup in setups]
    setups = [with_sizes_from_arguments(backend, entry, setup) for setup in setups]
    if entry.registered_shapes and folder and not settings.base_url:
        setups = _registered_setups(backend, entry, folder, setups)

    checkpoint = Checkpoint(
        architecture=architecture,
        quantized=quantized,
        rounds_to=None if entry.reference else rounds_to,
        experts=experts,
        float32=float32_weights,
    )
    spec_class = ExternalServer if settings.base_url else EngineSpec
    for setup, server in itertools.product(setups, (False, True)):
        axes = Axes(
            modes=tuple(dict.fromkeys(other.mode for other in setups)),
            extra_dtypes=() if settings.dtypes or entry.dtypes else tuple(dtypes[1:]),
            tensor_parallel_sizes=tuple(s.tensor_parallel for s in setups if s.mode is setup.mode),
            executors=tuple(_executors(entry)),
        )
        for executor in axes.executors if setup.tensor_parallel > 1 else [None]:
            yield spec_class(
                backend=backend,
                settings=settings,
                features=features,
                model=entry,
                short_name=name,
                checkpoint=checkpoint,
                axes=axes,
                setup=setup,
                executor=executor,
                server=server,
            )
