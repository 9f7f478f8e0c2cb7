"""A prompt file holds plain lines, a table, or JSON. A file that could be two of them is refused.

- Plain text has one prompt a line. A `.txt` file that looks like a table or JSON is refused as
  ambiguous.
- In `.csv`, with commas or semicolons, and in `.tsv`, the first row names the columns. The prompts
  are in `prompt`, or in the only one of `text`, `question`, `instruction` and `input`. If the first
  row has a space after its commas, such spaces are dropped.
- `.json`, `.jsonl` and `.ndjson` hold an array, or one entry a line. An entry is a string, or an
  object with one of those keys.
- An entry with `messages`, or with ShareGPT's `conversations`, gives the turns up to the user's
  last. They go through the model's chat template, or are joined if no template accepts them.
- An OpenAI batch file gives the prompt or messages of each `body`, and not its sampling settings.

A pipe, `-` for the standard input, or a file with another extension is read by its content, but
`.yaml`, `.yml`, `.toml`, `.xml` and `.html` are refused. A pipe's text is copied into the kit's
cache, for xdist's workers and for reruns. Prompts that do not fit the engine's `max_model_len` get
an engine of their own. A prompt that is too long for the model itself neither passes nor fails (it
is inconclusive), and the others are judged.
"""

import contextlib
import csv
import hashlib
import io
import json
import re
from pathlib import Path
from typing import Any

from vllm_spyre_tests._base import files
from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._config.files import path_from
from vllm_spyre_tests._config.prompt_entries import NAMES, is_message, name_among, prompts_of

_JSON = (".json", ".jsonl", ".ndjson")
_DELIMITERS = {".csv": ",;\t", ".tsv": "\t", ".tab": "\t"}
_COLUMN_NAME = re.compile(r"([\w#.-]+( [\w-]+)?)?")
_REFUSED_SUFFIXES = (".yaml", ".yml", ".toml", ".xml", ".html")


def read_prompts(path: Path) -> tuple[str, ...]:
    return _prompts_in(files.read_text(path, "prompt"), path)


def copy_if_pipe(given: str, folder: Path) -> str:
    """Return a path that each process of a run can read. A pipe's text is copied into the cache."""
    path = Path("/dev/stdin") if given == "-" else path_from(given, folder)
    if not (path.is_fifo() or path.parent in map(Path, ("/dev", "/dev/fd", "/proc/self/fd"))):
        return given
    text = files.read_text(path, "prompt")
    _prompts_in(text, path)  # so that an error names the pipe
    name = hashlib.sha256(text.encode()).hexdigest()[:16] + path.suffix
    with files.writing_to_the_cache():
        files.write_atomically(copy := files.cache_folder("prompts") / name, text)
    return str(copy)


def _prompts_in(text: str, path: Path) -> tuple[str, ...]:
    suffix = path.suffix.lower()
    if suffix in _REFUSED_SUFFIXES:
        raise UsageError(
            f"{path}: prompts are read from plain lines, CSV, TSV and JSON, not {suffix}"
        )
    if suffix not in (*_JSON, *_DELIMITERS):
        said_to_be_plain = suffix == ".txt"
        suffix = _looks_like(text, said_to_be_plain)
        if suffix and said_to_be_plain:
            raise UsageError(
                f"{path}: this could be plain lines or a {suffix} file. Name it {suffix}, or give "
                "the lines as a JSON array"
            )
    if not text.strip():
        prompts = []
    elif suffix in _JSON:
        prompts = [p for place, entry in _entries(text, path) for p in prompts_of(entry, place)]
    elif suffix:
        prompts = _prompts_in_table(text, path, _DELIMITERS[suffix])
    else:
        prompts = _lines(text)
    if not prompts:
        raise UsageError(f"{path}: there is no prompt in this file")
    return tuple(prompts)


def _lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line.strip()]


def _looks_like(text: str, said_to_be_plain: bool) -> str:
    """Return the suffix that suits this text, or an empty string for plain lines."""
    lines = _lines(text)
    if not lines:
        return ""
    first = lines[0].strip()
    if first in ("[", "{") or (
        first.startswith(("[", "{")) and (_is_json(text) or _is_json(first))
    ):
        return ".json"
    starts = {line.lstrip()[0] for line in lines}
    # In a `.txt` file, lines that are all in quotes are prompts, and not JSON strings.
    only_quoted = starts == {'"'} and said_to_be_plain
    if starts <= {*'"[{'} and not only_quoted and all(map(_is_json, lines)):
        return ".jsonl"
    for suffix, delimiter in ((".tsv", "\t"), (".csv", ","), (".csv", ";")):
        with contextlib.suppress(csv.Error):
            if _is_a_table(text, lines, delimiter):
                return suffix
    return ""


def _is_a_table(text: str, lines: list[str], delimiter: str) -> bool:
    """Say whether the first row reads as names of columns, or a quoted cell spans several lines."""
    header = _header(text, delimiter)
    are_names = all(_COLUMN_NAME.fullmatch(cell.strip()) for cell in header)
    if are_names and _has_a_prompt_column(header) and len(lines) > 1:
        return True
    rows = [row for _, row in _rows(text, delimiter)]
    is_rectangular = len(header) > 1 and len(rows) > 1 and {*map(len, rows)} == {len(header)}
    are_single_words = are_names and not any(" " in cell for cell in header)
    return is_rectangular and (are_single_words or len(rows) < len(lines))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _entries(text: str, path: Path) -> list[tuple[str, Any]]:
    """Return the entries of one JSON document or of JSON Lines, each after its location."""
    lines = _lines(text)
    if len(lines) > 1 and _is_json(lines[0]):
        numbered = ((f"{path}: line {n}", line) for n, line in enumerate(text.split("\n"), start=1))
        return [(place, _parse(line, place)) for place, line in numbered if line.strip()]
    document = _parse(text, str(path))
    if isinstance(document, dict) and isinstance(document.get("prompts"), list):
        document = document["prompts"]
    if not isinstance(document, list) or (document and all(map(is_message, document))):
        document = [document]  # a single entry, or the messages of a single chat
    return [(f"{path}: entry {number}", entry) for number, entry in enumerate(document, start=1)]


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{place} is not valid JSON text: {error}") from None


def _rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Return the rows that are not blank, each after the number of its last line.

    The first row tells whether a space follows each comma.
    """
    spaced = delimiter != "\t" and f"{delimiter} " in "".join(_lines(text)[:1])
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=spaced
    )
    try:
        return [(reader.line_num, row) for row in reader if any(map(str.strip, row))]
    except csv.Error as error:
        raise csv.Error(f"line {reader.line_num}: {error}") from None


def _tab_separated(text: str) -> list[tuple[int, list[str]]]:
    """Return the rows of a TSV file, each after its line number.

    Spreadsheets quote cells, and most other programs do not, so both readings are tried.
    """
    numbered = enumerate(text.split("\n"), start=1)
    raw = [(number, line.split("\t")) for number, line in numbered if line.strip()]
    raw_is_rectangular = len({len(row) for _, row in raw}) == 1
    try:
        quoted = _rows(text, "\t")
    except csv.Error:
        if raw_is_rectangular:
            return raw
        raise
    if raw_is_rectangular and len(raw[0][1]) > 1 and len(quoted) != len(raw):
        raise csv.Error(f"it has {len(raw)} rows if they are text, and {len(quoted)} if they quote")
    return quoted


def _header(text: str, delimiter: str) -> list[str]:
    return next(csv.reader(_lines(text)[:1], delimiter=delimiter, skipinitialspace=True))


def _has_a_prompt_column(header: list[str]) -> bool:
    return any(cell.strip().lower() in NAMES for cell in header)


def _prompts_in_table(text: str, path: Path, delimiters: str) -> list[str]:
    try:
        named = (d for d in delimiters if _has_a_prompt_column(_header(text, d)))
        delimiter = next(named, delimiters[0])
        rows = _tab_separated(text) if delimiter == "\t" else _rows(text, delimiter)
    except csv.Error as error:
        raise UsageError(f"{path}: the quotes of this table are not clear: {error}") from None
    if not rows:
        return []
    _, header = rows[0]
    column = header.index(name_among(header, f"{path}: the first row"))
    for line, row in rows[1:]:
        if len(row) > len(header):
            raise UsageError(
                f"{path}: line {line} has more cells than the first row. Quote its text"
            )
        if len(row) <= column or not row[column].strip():
            raise UsageError(f"{path}: line {line} has no prompt")
    return [row[column] for _, row in rows[1:]]
