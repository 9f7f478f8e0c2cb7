"""The engine configurations that a run covers: backend x mode x model, and their variants."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from vllm_spyre_tests._backends.base import SIZE_ARGUMENTS, Backend, EngineSetup, installed_version
from vllm_spyre_tests._config.models import Model
from vllm_spyre_tests._config.prompt_entries import Conversation
from vllm_spyre_tests._config.schema import ModelEntry
from vllm_spyre_tests._config.settings import Settings
from vllm_spyre_tests._data.errors import UsageError
from vllm_spyre_tests._data.terms import (
    Executor,
    Shapes,
)
from vllm_spyre_tests._models import contents, hub, locate, miniature, zoo
from vllm_spyre_tests._runs.targets import Target

PROMPT_ANSWER = 20
"""The most tokens generated for each of the user's own prompts."""
_SPECIAL_TOKENS = 4
_TEMPLATE_TOKENS = 64
"""For each message, and for the one that a chat template may add."""
_USUAL_CONTEXT, _CONTEXT_WITH_IMAGES = 2048, 4096


def plan(settings: Settings, say: Callable[[str], None]) -> list[Target]:
    backends = settings.backends[:1] if settings.base_url else settings.backends
    targets: list[Target] = []
    for backend in backends:
        models = settings.models(backend)
        for model, name in zip(models, _short_names([m.entry for m in models]), strict=True):
            of_model = [
                _with_origins(target, model, settings)
                for target in variants(settings, backend, model.entry, name, say)
            ]
            if backend.costly_starts and not settings.modes:
                of_model = _with_few_starts(of_model)
            for target in of_model:
                targets += _with_room_for_prompts(settings, target, say)
    for target in targets:
        starts = not (target.url or target.skip_reason)
        if starts and (problem := target.backend.shape_problem(target.setup)):
            raise UsageError(f"the shapes of {target.model.id} on {target.backend.name}: {problem}")
    return targets


def _with_origins(target: Target, model: Model, settings: Settings) -> Target:
    """An FP8 model rounds to FP8 whatever its hardware's `precision`, unless it has one of its own."""
    if target.fp8 and "precision" in model.general:
        target = replace(target, model=target.model.but(precision=None))
    return replace(target, by_default=model.by_default and not settings.modes)


def _with_few_starts(targets: list[Target]) -> list[Target]:
    """Marks most of one model's sharded engines `slow`, which leaves them out unless asked for.

    What stays is each size in the last mode, which builds on the others, and the largest size's
    server. The smallest size keeps every engine.
    """
    runnable = [target.setup for target in targets if not target.skip_reason]
    if not runnable:
        return targets
    last_mode = runnable[-1].mode
    largest = max(setup.tensor_parallel for setup in runnable if setup.mode is last_mode)

    def stays(target: Target) -> bool:
        if target.smallest or target.skip_reason:
            return True
        if target.server and target.setup.tensor_parallel < largest:
            return False
        return target.setup.mode is last_mode

    slow = targets[0].model.but(marks=(*targets[0].model.marks, "slow"))
    return [target if stays(target) else replace(target, model=slow) for target in targets]


def most_tokens(prompt: str) -> int:
    """Nothing is tokenised yet, so a prompt is taken to have as many tokens as bytes."""
    messages = len(prompt.messages) + 1 if isinstance(prompt, Conversation) else 0
    return len(prompt.encode()) + _SPECIAL_TOKENS + messages * _TEMPLATE_TOKENS


def _with_room_for_prompts(
    settings: Settings, target: Target, say: Callable[[str], None]
) -> list[Target]:
    setup, model = target.setup, target.model
    if (
        not settings.prompts
        or target.url
        or setup.kind != "decoder"
        or target.server
        or not target.smallest
    ):
        return [target]
    longest = max(map(most_tokens, settings.prompts))
    if target.skip_reason or target.backend.room(setup, longest) >= PROMPT_ANSWER:
        return [target]
    folder = locate.fetch(model.id, model.revision, settings.model_dir, say, weights=False)
    most = contents.context_limit(folder) or _USUAL_CONTEXT
    block = setup.shapes.block
    spare = math.ceil(PROMPT_ANSWER / block) * block
    length = min(math.ceil(longest / block), (most - spare) // block) * block
    shapes = setup.shapes.but(
        context=max(setup.shapes.context, length + spare), warmup=[(length, PROMPT_ANSWER, 2)]
    )
    grown = replace(target, setup=replace(setup, shapes=shapes), serves="prompts")
    return [replace(target, serves="suite"), grown]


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


def _folder_to_read(
    settings: Settings, backend: Backend, entry: ModelEntry, say: Callable[[str], None]
) -> Path | None:
    """The plan depends on a model's small files, so they are downloaded, but for the kit's own list.

    Offline, a model that is not here is planned by its `kind`, and refused if it is selected.
    """
    if backend.unavailable() and not settings.base_url:
        return None
    if entry.kind is None or entry.registered_shapes:
        return locate.fetch(entry.id, entry.revision, settings.model_dir, say, weights=False)
    if entry.id in zoo.NAMES:
        return locate.on_disk(entry.id, None, None)
    if entry.id in settings.default_models and backend.runs_by_default:
        return None  # they hold no surprise there, and looking takes a second
    if entry.id in settings.shipped_models or hub.offline():
        return locate.on_disk(entry.id, entry.revision, settings.model_dir)
    return locate.fetch(entry.id, entry.revision, settings.model_dir, say, False, entry.kind)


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


def variants(
    settings: Settings, backend: Backend, entry: ModelEntry, name: str, say: Callable[[str], None]
) -> Iterator[Target]:
    kind, quantized = entry.kind or "decoder", "quantized" in entry.marks
    shapes, float32_weights = shapes_of(backend, entry), False
    fp8, multimodal = quantized, False  # until its files are here
    if folder := _folder_to_read(settings, backend, entry, say):
        kind, float32_weights = entry.kind or contents.kind(folder), contents.is_float32(folder)
        quantized = quantized or contents.is_quantized(folder)
        fp8, multimodal = contents.is_fp8(contents.config(folder)), contents.takes_images(folder)
        if "context" not in entry.shapes.model_fields_set:
            shapes = shapes.but(context=_context_for(folder, shapes))

    modes = list(backend.modes_for(kind))
    if settings.modes:  # a mode that it lacks stays in, to be skipped with the reason
        offered = [mode for mode in modes if mode in settings.modes] or settings.modes[:1]
        modes = settings.modes if kind == "decoder" else offered
    elif entry.tests == "architecture":
        modes = modes[-1:]
    dtypes = settings.dtypes or entry.dtypes or backend.dtypes_for(kind, float32_weights)
    sizes = sorted(set(entry.tensor_parallel))
    if settings.base_url:
        modes, dtypes, sizes = modes[:1], dtypes[:1], [1]

    setups = [
        EngineSetup(mode=mode, shapes=shapes, dtype=dtype, kind=kind, tensor_parallel=size)
        for mode, dtype, size in itertools.product(modes, dtypes, sizes)
    ]
    setups = [replace(setup, multimodal=multimodal) for setup in setups]
    setups = [with_sizes_from_arguments(backend, entry, setup) for setup in setups]
    if entry.registered_shapes and folder and not settings.base_url:
        setups = _registered(backend, entry, folder, setups)

    for setup, server in itertools.product(setups, (False, True)):
        size = setup.tensor_parallel
        least = min(other.tensor_parallel for other in setups if other.mode is setup.mode)
        executors: Sequence[Executor | None] = _executors(entry) if size > 1 else [None]
        last_mode = setup.mode is modes[-1]
        named = settings.dtypes or entry.dtypes or settings.modes
        repeats = not (last_mode or setup.dtype == dtypes[0] or named)
        for executor in executors:
            yield Target(
                backend=backend,
                model=entry.but(marks=(*entry.marks, "slow")) if repeats else entry,
                short_name=name,
                setup=setup,
                executor=executor,
                server=server,
                url=settings.base_url,
                quantized=quantized,
                fp8=fp8 and not entry.reference,
                float32_weights=float32_weights,
                last_mode=last_mode,
                smallest=size == least and executor == executors[0],
            )
