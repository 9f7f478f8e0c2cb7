"""Which files in a report folder the kit wrote. It moves and replaces no others."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from vllm_spyre_tests._base import files
from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._report.manifest import Manifest

# The manifest lists the planned tests. A transcript is the file of all that one test ran.
MANIFEST, TRANSCRIPTS = "run.json", "transcripts"
LOGS, COMPARISON, REPRO = "engine-logs", "compare.html", "repro"
REPORTS = ("report.json", "report.html", "support.json", "support.md")

_ENGINE_ID = r".+-(static|continuous|chunked|prefix|external)-.+"  # backend-mode-model
_SCENARIO_OR_SCRIPT = rb'\{"format": \d+, "requests"|"""Reproduces a fault'
_FILE_PATTERNS = {
    REPRO: (r"\w*-[0-9a-f]{8}\.(json|py)", _SCENARIO_OR_SCRIPT),
    LOGS: (rf"{_ENGINE_ID}\.\d+\.log", rb"===== starting "),
}
"""For each subfolder, these patterns match the names of the kit's files and their first bytes."""
_TRANSCRIPT = re.compile(rb'\{"format": \d+, "id": ')
_REPORT = re.compile(rb'\s*\{\s*"format": ?\d+,\s*"complete": ?\w+,\s*"(summary|matrices)"')
_PAGE = re.compile(
    rb"<title>[^<]*vllm-spyre-tests|^# Support matrix\n\nMeasured by vllm-spyre-tests"
)


def transcripts_in(folder: Path) -> list[Path]:
    return sorted((folder / TRANSCRIPTS).glob("[!.]*.json"))


def refuse_to_replace_others(folder: Path, names: tuple[str, ...]) -> None:
    """Raise a usage error if one of these files exists and the kit did not write it."""
    for path in (folder / name for name in names):
        if (path.exists() or path.is_symlink()) and not _is_ours(path):
            raise _in_the_way(path)


def set_earlier_run_aside(folder: Path, inputs: Collection[Path] = ()) -> None:
    """Move the kit's files into `earlier/N`, except for the new run's `inputs`.

    Nothing moves if a file of the user's would be replaced, or read as the kit's.
    """
    refuse_to_replace_others(folder, (MANIFEST, *REPORTS))
    needed = {path.resolve() for path in inputs}
    if not (ours := [path for path in _written_by_us(folder) if path.resolve() not in needed]):
        return
    places = (folder / "earlier" / str(number) for number in itertools.count(1))
    aside = next(place for place in places if not place.exists())
    for path in ours:
        (moved := aside / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        path.rename(moved)
    for parent in {path.parent for path in ours} - {folder}:
        with contextlib.suppress(OSError):
            parent.rmdir()


def _written_by_us(folder: Path) -> Iterator[Path]:
    """Yield the kit's files, reports first: a move that is cut short then leaves none stale."""
    yield from filter(_is_ours, (folder / name for name in (*REPORTS, COMPARISON, MANIFEST)))
    for path in transcripts_in(folder):
        if not (_TRANSCRIPT.match(_first_bytes(path)) or _loads(Recording, path)):
            raise _in_the_way(path)
        yield path
    for name, (pattern, start) in _FILE_PATTERNS.items():
        for path in (folder / name).glob("*"):
            if re.fullmatch(pattern, path.name) and re.match(start, _first_bytes(path)):
                yield path
                if name == REPRO and path.suffix == ".py" and path.with_suffix("").is_dir():
                    yield path.with_suffix("")  # the folder of the script's models


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.name == MANIFEST:
        return _loads(Manifest, path)
    start = _first_bytes(path)
    return bool(_REPORT.match(start) if path.suffix == ".json" else _PAGE.search(start))


def _first_bytes(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(4096)


def _loads(record: type[Recording | Manifest], path: Path) -> bool:
    try:
        files.load(record, path, "transcript")
    except UsageError:
        return False
    return True


def _in_the_way(path: Path) -> UsageError:
    return UsageError(
        f"{path} is not as the kit writes it, so it is left alone. Move it, or give --report "
        "another folder"
    )
