"""Each function here makes sure that one kind of generated model is in the kit's cache.

The zoo is the built-in models of many architectures. A miniature is a shrunk copy of a real model,
a layout is one way to save a model's files, and `tiny-TYPE` is a small model of any `model_type`.

Whatever needs neither torch nor transformers is written in this process. The rest is left to the
child process in `generator.py`. Its imports take longer than writing many models does, so it gets
several models at once.
"""

import functools
import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from filelock import FileLock

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.files import cache_folder, writing_to_the_cache
from vllm_spyre_tests._base.log import log
from vllm_spyre_tests._base.options import SavedAs
from vllm_spyre_tests._models import (
    by_type,
    contents,
    distinct,
    folders,
    layouts,
    miniature,
    resaved,
    tiny,
    zoo,
)

_TIMEOUT_SECONDS = 1800


def tiny_model(name: str) -> Path:
    """Return the folder of one of `tiny.NAMES`, with its weights."""
    return folders.ensure(_folder(name, revision=2), functools.partial(tiny.write, name))


def zoo_model(name: str) -> Path:
    """Return the folder of one of `zoo.NAMES`. It has no weights until `add_weights` is called."""
    return folders.ensure(_folder(name, revision=1), functools.partial(zoo.write, name))


def miniature_of(original: Path, name: str) -> Path:
    """Return the folder of a miniature. It has no weights until `add_weights` is called."""
    digest = hashlib.sha256()
    for path in miniature.files_of(original):
        digest.update(str(path.relative_to(original)).encode() + path.read_bytes())
    full_width = name.startswith(miniature.FULL_WIDTH)
    folder = _folder(f"tiny-{'wide-' * full_width}{digest.hexdigest()[:16]}", revision=1)
    try:
        config = miniature.shrunk(contents.config(original), full_width)
        return folders.ensure(folder, functools.partial(miniature.write, original, config))
    except UsageError as error:
        raise UsageError(f"model {name} cannot be shrunk: {error}") from None


def add_weights(name: str, folder: Path) -> None:
    """Generate the weights of a miniature, or those of the whole zoo if `name` is in the zoo."""
    _generate_missing(
        "zoo_weights",
        wanted={str(folder): name},
        is_done=lambda path: folders.is_complete(Path(path), part="weights"),
        also=(str(zoo_model(other)) for other in zoo.NAMES if name in zoo.NAMES),
    )


def layout(name: str) -> Path:
    """Return the model folder of a layout. If it is missing, all missing layouts are generated."""
    folder = layouts.folder(name)
    _generate_missing(
        "layout_files",
        wanted={name: layouts.PREFIX + name},
        is_done=lambda other: folders.is_complete(layouts.root(other)),
        also=layouts.ALL,
    )
    return folder


def save_again(copies: Iterable[tuple[Path, SavedAs]]) -> None:
    """Save the model of each of these folders in the layout that goes with it."""
    roots = {f"{layout}:{model}": resaved.root(model, layout) for model, layout in copies}
    with writing_to_the_cache():
        _generate_missing(
            "resaved_files",
            wanted={argument: root.name for argument, root in roots.items()},
            is_done=lambda argument: folders.is_complete(roots[argument]),
        )


def distinct_copies(originals: Mapping[distinct.Copy, Path]) -> None:
    """Generate each of these copies from its original's folder."""
    by_argument = {copy._replace(original=str(path)).name: copy for copy, path in originals.items()}
    made = {argument: copy.folder(originals[copy]) for argument, copy in by_argument.items()}
    _generate_missing(
        "distinct_files",
        wanted={argument: copy.name for argument, copy in by_argument.items()},
        is_done=lambda argument: folders.is_complete(made[argument]),
    )


def of_types(model_types: Iterable[str]) -> None:
    """Generate a `tiny-TYPE` for each type. `by_type.why_unusable` then tells which are unusable."""
    _generate_missing(
        "by_type_files",
        wanted={model_type: by_type.name_of(model_type) for model_type in model_types},
        is_done=lambda model_type: bool(by_type.why_unusable(model_type)) or is_made(model_type),
    )


def is_made(model_type: str) -> bool:
    """Return whether the cache has a usable `tiny-TYPE` of this type."""
    return not by_type.why_unusable(model_type) and folders.is_complete(by_type.folder(model_type))


def _folder(name: str, revision: int) -> Path:
    """Return the model's folder in the cache. A new `revision` leaves the old files unused."""
    return cache_folder("models") / f"{name}-r{revision}"


def _generate_missing(
    module: str, wanted: dict[str, str], is_done: Callable[[str], bool], also: Iterable[str] = ()
) -> None:
    """Call `module.generate` in a child process, for each argument whose model is missing.

    `wanted` maps each argument to the name of its model, and a failure of any raises `UsageError`.
    The arguments in `also` are generated only if a child process is needed anyway.
    """
    if all(map(is_done, wanted)):
        return
    # Under this lock, xdist's workers wait for one child process, and do not each start their own.
    with FileLock(cache_folder("models") / f".{module}.lock"):
        if not (missing := [argument for argument in wanted if not is_done(argument)]):
            return
        others = [other for other in also if other not in wanted and not is_done(other)]
        what = wanted[missing[0]] if len(missing) == 1 else f"{len(missing)} models"
        errors = _run_generator(what, module, [*missing, *others])
    for argument in missing:
        if argument in errors:
            raise UsageError(f"model {wanted[argument]} cannot be generated: {errors[argument]}")


def _run_generator(what: str, module: str, arguments: Sequence[str]) -> dict[str, str]:
    log.info(f"generating {what}")
    result = subprocess.run(
        [sys.executable, "-P", "-m", f"{__package__}.generator", module, *arguments],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "OTEL_SDK_DISABLED": "true"},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_TIMEOUT_SECONDS,
    )
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2] or "its process ended"
        raise UsageError(f"model {what} cannot be generated: {cause}")
    return dict(json.loads(result.stdout.splitlines()[-1]))
