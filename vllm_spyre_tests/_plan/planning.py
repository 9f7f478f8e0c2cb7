"""The engines that a run covers: backend x mode x model, and their variants."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._backends.base import SIZE_ARGUMENTS, Backend, EngineSetup, installed_version
from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.terms import (
    Capability,
    Executor,
    Shapes,
)
from vllm_spyre_tests._config.models import Model
from vllm_spyre_tests._config.prompt_entries import Conversation
from vllm_spyre_tests._config.schema import ModelEntry
from vllm_spyre_tests._config.settings import Settings, claimed_decoders
from vllm_spyre_tests._models import by_type, contents, hub, locate, miniature, zoo
from vllm_spyre_tests._plan.spec import EngineSpec, PluginSpec

PROMPT_ANSWER = 20
"""The most tokens generated for each of the user's own prompts."""
_SPECIAL_TOKENS = 4
_TEMPLATE_TOKENS = 64
"""For each message, and for the one that a chat template may add."""
_PROMPTS_PER_TEST = 16
_CHUNK_OF_A_HYBRID = 2
_USUAL_CONTEXT, _CONTEXT_WITH_IMAGES = 2048, 4096


def plan(settings: Settings) -> list[EngineSpec]:
    backends = settings.backends[:1] if settings.base_url else settings.backends
    specs: list[EngineSpec] = []
    for backend in backends:
        models = settings.models(backend)
        for model, name in zip(models, _short_names([m.entry for m in models]), strict=True):
            for spec in specs_of(settings, backend, model.entry, name):
                specs += _with_room_for_prompts(settings, _with_origins(spec, model, settings))
        if settings.sweep and not (settings.named or settings.base_url or backend.unavailable()):
            specs += _sweep(settings, backend)
    for spec in specs:
        if spec.starts and (problem := spec.backend.shape_problem(spec.setup)):
            raise UsageError(f"the shapes of {spec.model.id} on {spec.backend.name}: {problem}")
    return specs


def _sweep(settings: Settings, backend: Backend) -> Iterator[EngineSpec]:
    """One offline engine for each architecture that the backend claims."""
    names = [*map(by_type.name_of, sorted(claimed_decoders(backend)))]
    hybrids = claimed_decoders(backend, recurrent=True)  # the zoo's namesakes only attend
    names += [name for name, meant in by_type.rules()["aliases"].items() if meant in hybrids]
    here = [name for name in names if name in locate.BUILT_IN or locate.type_of(name)]
    for model in settings.as_if_named(backend, here) if here else ():
        entry = model.entry.but(kind="decoder", tests="sweep", tensor_parallel=[1])
        made = specs_of(settings, backend, entry, f"sweep-{entry.name or entry.id}")
        yield from (spec for spec in made if not (spec.server or spec.extra_dtype))


def beside(specs: Sequence[EngineSpec], settings: Settings) -> Iterator[EngineSpec]:
    """What pytest adds to a plan: a rehearsal of the device's path, and a spec for each plugin."""
    if settings.base_url:
        return
    backends = dict.fromkeys(settings.backends, False)
    chosen = settings.named or settings.modes or settings.backend_origin != "default"
    if not chosen and all(backend.hardware == "cpu" for backend in backends):
        for host in (b for b in settings.backends if b.rehearsed_by and not b.unavailable()):
            backends[backend := registry.load(host.rehearsed_by or "")] = True
            for spec in specs:
                if spec.backend is host and spec.model.bare_starts and _is_its_main_server(spec):
                    made = specs_of(settings, backend, spec.model, spec.short_name)
                    main = filter(_is_its_main_server, made)
                    yield from (replace(s, rehearses=True, by_default=True) for s in main)
    for backend, rehearses in backends.items():
        if backend.plugin != "vllm":
            spec = next(
                specs_of(settings, backend, ModelEntry(id="tiny-llama", kind="decoder"), "")
            )
            by_default = not (settings.named or settings.modes)
            yield PluginSpec.like(replace(spec, rehearses=rehearses, by_default=by_default))


def _is_its_main_server(spec: EngineSpec) -> bool:
    return spec.server and spec.smallest and spec.last_mode


def _with_origins(spec: EngineSpec, model: Model, settings: Settings) -> EngineSpec:
    """An FP8 model rounds to FP8 whatever its hardware's `precision`, unless it has one of its own."""
    if spec.fp8 and "precision" in model.general:
        spec = replace(spec, model=spec.model.but(precision=None))
    by_default = model.by_default and not settings.modes
    return replace(spec, by_default=by_default, as_shipped=model.as_shipped)


def _most_tokens(prompt: str) -> int:
    """Nothing is tokenised yet, so a prompt is taken to have as many tokens as bytes."""
    messages = len(prompt.messages) + 1 if isinstance(prompt, Conversation) else 0
    return len(prompt.encode()) + _SPECIAL_TOKENS + messages * _TEMPLATE_TOKENS


def prompt_batches(prompts: Sequence[str], specs: Sequence[EngineSpec]) -> Iterator[list[int]]:
    """By number. One that may be too long for some model is alone, so that the others get a verdict."""
    takers = (spec for spec in specs if spec.setup.kind == "decoder" and not spec.skip_reason)
    takers = (spec for spec in takers if not (isinstance(spec, PluginSpec) or spec.rehearses))
    roomiest: dict[str, int] = {}
    for spec in takers if prompts else ():
        name = f"{spec.backend.name} {spec.setup.mode} {spec.short_name}"
        roomiest[name] = max(roomiest.get(name, 0), spec.longest_prompt())
    surely_fits = min(roomiest.values(), default=0)
    for fits, group in itertools.groupby(
        range(len(prompts)), lambda number: _most_tokens(prompts[number]) <= surely_fits
    ):
        numbers, size = list(group), _PROMPTS_PER_TEST if fits else 1
        yield from (numbers[start : start + size] for start in range(0, len(numbers), size))


def _with_room_for_prompts(settings: Settings, spec: EngineSpec) -> list[EngineSpec]:
    setup, model = spec.setup, spec.model
    if (
        not settings.prompts
        or spec.url
        or setup.kind != "decoder"
        or spec.server
        or not spec.smallest
    ):
        return [spec]
    longest = max(map(_most_tokens, settings.prompts))
    if spec.skip_reason or spec.backend.room(setup, longest) >= PROMPT_ANSWER:
        return [spec]
    folder = locate.fetch(model.id, model.revision, settings.model_dir, weights=False)
    most = contents.context_limit(folder) or _USUAL_CONTEXT
    block = setup.shapes.block
    spare = math.ceil(PROMPT_ANSWER / block) * block
    length = min(math.ceil(longest / block), (most - spare) // block) * block
    shapes = setup.shapes.but(
        context=max(setup.shapes.context, length + spare), warmup=[(length, PROMPT_ANSWER, 2)]
    )
    grown = replace(spec, setup=replace(setup, shapes=shapes), serves="prompts")
    return [replace(spec, serves="suite"), grown]


def shapes_of(backend: Backend, entry: ModelEntry) -> Shapes:
    return _as_configured(backend.shapes, entry)


def _as_configured(shapes: Shapes, entry: ModelEntry) -> Shapes:
    return shapes.but(**{k: getattr(entry.shapes, k) for k in entry.shapes.model_fields_set})


def with_sizes_from_arguments(
    backend: Backend, entry: ModelEntry, setup: EngineSetup
) -> EngineSetup:
    """An engine argument that overrules one of the shapes becomes that shape."""
    own = backend.engine_args(setup)
    sizes = {
        name: entry.engine_args[argument]
        for name, argument in SIZE_ARGUMENTS.items()
        if own.get(argument) == getattr(setup.shapes, name)
        and isinstance(entry.engine_args.get(argument), int)
        and entry.engine_args[argument] > 0
    }
    return replace(setup, shapes=setup.shapes.but(**sizes))


def _registered(
    backend: Backend, entry: ModelEntry, folder: Path, setups: list[EngineSetup]
) -> list[EngineSetup]:
    """Those that the plugin registers for the model, each with its shapes."""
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
    seen: Counter[str] = Counter()
    for entry in entries:
        last = entry.id.rstrip("/").rpartition("/")[2]
        if entry.id.startswith(miniature.PREFIX):
            last = miniature.PREFIX + last.removeprefix(miniature.PREFIX)
        name = entry.name or re.sub(r"[^\w.-]", "_", last, flags=re.ASCII)
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}.{seen[name]}"


def _folder_to_read(settings: Settings, backend: Backend, entry: ModelEntry) -> Path | None:
    """The plan depends on a model's small files, so they are downloaded, but for the kit's own list.

    Offline, a model that is not here is planned by its `kind`, and refused if it is selected.
    """
    if backend.unavailable() and not settings.base_url:
        return None
    if entry.kind and locate.type_of(entry.id, settings.model_dir):
        return None  # it is made only if it is selected
    if entry.kind is None or entry.registered_shapes:
        return locate.fetch(entry.id, entry.revision, settings.model_dir, weights=False)
    if entry.id in zoo.NAMES:
        return locate.on_disk(entry.id, None, None)
    if entry.id in settings.default_models and backend.runs_by_default:
        return None  # they hold no surprise there, and looking takes a second
    if entry.id in settings.shipped_models or hub.offline():
        return locate.on_disk(entry.id, entry.revision, settings.model_dir)
    return locate.fetch(entry.id, entry.revision, settings.model_dir, False, entry.kind)


def _context_for(folder: Path, shapes: Shapes) -> int:
    """Enough for an image of a few tiles, and no more than the model takes."""
    context = shapes.context
    if 2 * contents.image_patches(folder) > context:
        context = max(context, _CONTEXT_WITH_IMAGES)
    most = (contents.context_limit(folder) or 0) // shapes.block * shapes.block
    return min(context, most or context)


def _executors(entry: ModelEntry) -> list[Executor]:
    """Ray only where it is installed, or is all that was asked for."""
    listed = list(dict.fromkeys(entry.executors))
    return [name for name in listed if name != "ray" or installed_version("ray")] or listed


def specs_of(
    settings: Settings, backend: Backend, entry: ModelEntry, name: str
) -> Iterator[EngineSpec]:
    kind, quantized = entry.kind or "decoder", "quantized" in entry.marks
    shapes, float32_weights = shapes_of(backend, entry), False
    fp8, multimodal = quantized, False  # until its files are here
    architecture = locate.type_of(entry.id, settings.model_dir) or ""
    listed_as = entry.id.replace("_", "-") if architecture else entry.id
    recurrent = by_type.is_recurrent(architecture)
    if architecture:
        float32_weights, multimodal = True, by_type.takes_images(architecture)
    if folder := _folder_to_read(settings, backend, entry):
        architecture = contents.architecture(folder)
        recurrent = by_type.is_recurrent(architecture) and not contents.only_attends(folder)
        kind, float32_weights = entry.kind or contents.kind(folder), contents.is_float32(folder)
        quantized = quantized or contents.is_quantized(folder)
        fp8, multimodal = contents.is_fp8(contents.config(folder)), contents.takes_images(folder)
        if "context" not in entry.shapes.model_fields_set:
            shapes = shapes.but(context=_context_for(folder, shapes))
    if recurrent and entry.tests != "sweep" and "chunk" not in entry.shapes.model_fields_set:
        # vLLM widens a block until it holds a state, and cuts chunks only at a block's edge.
        shapes = shapes.but(chunk=min(_CHUNK_OF_A_HYBRID * shapes.chunk, shapes.context))

    modes = list(backend.modes_for(kind))
    modes = [mode for mode in modes if mode in (backend.modes_of(architecture) or modes)] or modes
    if settings.modes:  # a mode that it lacks stays in, to be skipped with the reason
        offered = [mode for mode in modes if mode in settings.modes] or settings.modes[:1]
        modes = settings.modes if kind == "decoder" else offered
    elif entry.tests in ("architecture", "sweep") or (entry.tests == "startup" and multimodal):
        # With a prefix cache, a state is kept in another way.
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
        setups = _registered(backend, entry, folder, setups)

    for setup, server in itertools.product(setups, (False, True)):
        size = setup.tensor_parallel
        of_mode = tuple(other.tensor_parallel for other in setups if other.mode is setup.mode)
        executors: Sequence[Executor | None] = _executors(entry) if size > 1 else [None]
        listed, place = settings.known_failures, (backend, setup, listed_as)
        known = [] if settings.base_url else listed.on(*place)
        elsewhere = [] if settings.base_url else listed.of_other_versions(*place)
        for executor in executors:
            yield EngineSpec(
                backend=backend,
                model=entry,
                short_name=name,
                setup=setup,
                executor=executor,
                server=server,
                url=settings.base_url,
                quantized=quantized,
                fp8=fp8 and not entry.reference,
                float32_weights=float32_weights,
                architecture=architecture,
                sweeps=settings.sweep,
                model_dir=settings.model_dir,
                timeouts=settings.timeouts,
                job_limit=settings.job_limits[quantized],
                known_failures=tuple(known),
                failures_of_other_versions=tuple(elsewhere),
                support=settings.claims(backend),
                tensor_parallel_sizes=of_mode,
                smallest=size == min(of_mode) and executor == executors[0],
                last_mode=setup.mode is setups[-1].mode,
                modes_named=bool(settings.modes),
                extra_dtype=setup.dtype != dtypes[0] and not (settings.dtypes or entry.dtypes),
            )
