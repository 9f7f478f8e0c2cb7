"""The folders of the zoo and of miniatures. Small files come at once, and weights on demand."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.files import cache_folder
from vllm_spyre_tests._base.log import log
from vllm_spyre_tests._models import by_type, contents, damage, layouts, miniature, tiny, zoo

_REVISION = 1
"""Part of a folder's name. Stored transcripts need the same bytes from every version."""
_WRITER = "vllm_spyre_tests._models.seeded_weights"
_PUBLISHER = "vllm_spyre_tests._models.layout_files"
_MAKER = "vllm_spyre_tests._models.by_type_files"
_WEIGHTS = "model.safetensors"
_PATIENCE = 1800


def of_the_zoo(name: str) -> Path:
    return _folder(name, lambda draft: zoo.write(name, draft))


def miniature_of(original: Path, name: str) -> Path:
    digest = hashlib.sha256()
    for path in miniature.files_of(original):
        digest.update(str(path.relative_to(original)).encode() + path.read_bytes())
    try:
        return _folder(f"tiny-{digest.hexdigest()[:16]}", lambda d: miniature.write(original, d))
    except UsageError as error:
        raise UsageError(f"model {name} cannot be shrunk: {error}") from None


def add_weights(name: str, folder: Path) -> None:
    """The whole zoo gets its weights at once, because the import takes longer than all of them."""
    if tiny.is_whole(folder, (_WEIGHTS,)):
        return
    with FileLock(folder.parent / ".weights.lock"):
        folders = map(of_the_zoo, zoo.NAMES) if name in zoo.NAMES else [folder]
        if not (lacking := [str(f) for f in folders if not tiny.is_whole(f, (_WEIGHTS,))]):
            return
        _generate(name, str(folder), _WRITER, lacking)


def of_a_layout(name: str) -> Path:
    """All that are missing are written at once."""

    def is_whole(layout: str) -> bool:
        folder = layouts.folder(layout)
        return contents.is_whole(folder, weights=True) and damage.is_sound(folder)

    if not is_whole(name):
        with FileLock(cache_folder("models") / ".layouts.lock"):
            if name in (lacking := [layout for layout in layouts.ALL if not is_whole(layout)]):
                _generate(layouts.PREFIX + name, name, _PUBLISHER, lacking)
    return layouts.folder(name)


def of_types(model_types: Iterable[str]) -> None:
    """Those that are missing are made at once. Of each that is unusable, its folder says why."""

    def lacking() -> list[str]:
        return [name for name in wanted if not (by_type.why_unusable(name) or is_made(name))]

    wanted = list(dict.fromkeys(model_types))
    if lacking():
        with FileLock(cache_folder("models") / ".types.lock"):
            if names := lacking():
                what = by_type.name_of(names[0]) if len(names) == 1 else f"{len(names)} models"
                _generate(what, "", _MAKER, names)


def is_made(model_type: str) -> bool:
    folder = by_type.folder(model_type)
    return contents.is_whole(folder, weights=True) and damage.is_sound(folder)


def _generate(name: str, wanted: str, writer: str, arguments: list[str]) -> None:
    """The writer's last line says, for each argument that failed, why."""
    log.info(f"generating {name}")
    result = subprocess.run(
        [sys.executable, "-P", "-m", writer, *arguments],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "OTEL_SDK_DISABLED": "true"},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_PATIENCE,
    )
    cause = result.stderr.strip().rpartition("\n")[2] or "its process ended"
    if result.returncode or (cause := json.loads(result.stdout.splitlines()[-1]).get(wanted)):
        raise UsageError(f"model {name} cannot be generated: {cause}")


def _folder(name: str, write: Callable[[Path], None]) -> Path:
    folder = cache_folder("models") / f"{name}-r{_REVISION}"
    present = tuple(path.name for path in folder.glob("*.json"))
    if contents.is_whole(folder, weights=False) and tiny.is_whole(folder, present):
        return folder
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".draft-") as draft:
        write(Path(draft))
        files = [path.relative_to(draft) for path in Path(draft).rglob("*") if path.is_file()]
        # config.json comes last, so that another process takes no half of a folder for a whole.
        for file in sorted(files, key=lambda file: file == Path("config.json")):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (draft / file).replace(folder / file)
    return folder
