"""The kit reads files in the usual encodings, and writes them so that a crash leaves no half file.

A file may be UTF-8, or UTF-16 with a byte order mark, and have any line ends. A configuration may
take 1 MiB, prompts or a scenario (a list of requests) 16 MiB, a transcript (one stored test) 128
MiB, and a `report.json` for `compare` 512 MiB. A scenario has at most 20,000 requests, with each of
`n` samples counted. A request's JSON schema, `engine_args` or a TOML key nests at most 64 deep.
"""

import codecs
import contextlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import platformdirs

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.record import R, Record, validate

FORMAT = 1
"""The version of scenario files and `report.json`."""
CONFIGURATION_FORMAT = 2
RECORDING_FORMAT = 4
"""The version of transcript files and `run.json`. Files of every earlier version still load."""

SIZE_LIMITS_MIB = {
    "configuration": 1,
    "prompt": 16,
    "scenario": 16,
    "transcript": 128,
    "report": 512,
}

CACHE_VARIABLE = "VLLM_SPYRE_TESTS_CACHE"

LFS_POINTER = b"version https://git-lfs.github.com/spec/"
LFS_ADVICE = "is a Git LFS pointer, and not the file itself. Run `git lfs pull`"


def read_text(path: Path, kind: str) -> str:
    """Return the file's text, with `\\n` line ends and without a byte order mark."""
    limit = SIZE_LIMITS_MIB[kind]
    try:
        with path.open("rb") as file:
            data = file.read(limit * 2**20 + 1)
    except OSError as error:
        raise UsageError(f"{path}: cannot read this {kind} file: {error.strerror}") from None
    if len(data) > limit * 2**20:
        raise UsageError(f"{path}: a {kind} file may be at most {limit} MiB")
    if data.startswith(LFS_POINTER):
        raise UsageError(f"{path} {LFS_ADVICE}")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8") from None
    if "\0" in text:
        raise UsageError(f"{path}: this is not UTF-8 text. Save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_format(version: object, path: Path, newest: int) -> None:
    readable = range(1, newest + 1)
    if version not in readable:
        known = f"1 to {newest}" if newest > 1 else "1"
        found = "missing" if version is None else repr(version)
        raise UsageError(
            f"{path}: 'format' is {found}, and this version of the kit reads format {known}"
        )


def _newest_format(record: type[Record]) -> int:
    return int(record.model_fields["format"].default)


def read_object(path: Path, kind: str) -> dict[str, object]:
    try:
        data = json.loads(read_text(path, kind))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: this {kind} file is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise UsageError(f"{path}: a {kind} file holds one JSON object")
    return data


def load(record: type[R], path: Path, kind: str) -> R:
    """Read a versioned JSON file."""
    data = read_object(path, kind)
    check_format(data.get("format"), path, _newest_format(record))
    # Only a scenario may name other files, such as images.
    return validate(record, data, path, path.parent if kind == "scenario" else None)


def save(record: Record, path: Path) -> None:
    """Write a JSON file in the record's newest format. Fields at their default are left out."""
    fields = json.loads(record.model_dump_json(exclude_defaults=True, by_alias=True))
    fields.pop("format", None)
    write_atomically(path, json.dumps({"format": _newest_format(type(record))} | fields) + "\n")


def write_atomically(path: Path, text: str | Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines([text] if isinstance(text, str) else text)
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def cache_folder(name: str) -> Path:
    """Return a writable folder in the kit's cache, or failing that in the temporary folder."""
    root = _cache_root()
    with contextlib.suppress(OSError):
        preferred = Path(root).expanduser().absolute()
        preferred.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds the user's prompts
        return _writable(preferred / name)
    with writing_to_the_cache():
        fallback = Path(tempfile.gettempdir()) / f"vllm-spyre-tests-{os.getuid()}"
        fallback.mkdir(mode=0o700, exist_ok=True)
        if fallback.lstat().st_uid != os.getuid():  # another user made it
            raise UsageError(f"{root} is not writable. Set {CACHE_VARIABLE} to a folder that is")
        return _writable(fallback / name)


def _cache_root() -> str:
    return os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("vllm-spyre-tests")


@contextlib.contextmanager
def writing_to_the_cache() -> Iterator[None]:
    """Turn an `OSError` into advice on how to make the cache writable."""
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot write to the cache {_cache_root()}: {error}. Make room, or set {CACHE_VARIABLE}"
        ) from None


def _writable(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
        probe.write(b"x")  # a full disk still lets a file be created
    return folder
