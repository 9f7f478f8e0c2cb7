"""The summary is printed to the terminal, and added to a GitHub job's summary.

A small run gets a row for each engine. Its *max error* is the largest difference from Hugging Face
in the test that came closest to its limit, and its *headroom* is that limit divided by the error. A
row with a failure has the error of its wrong requests, and no headroom.

A run of over 12 engines gets a row for each backend and precision, with the least headroom among
those engines. Its *smallest fault* is how far the output of a typical attention or MLP layer would
have had to be off, to fail a test in 16 bits or less. `-v`, `report.html` and the job summary have
every engine, each architecture's state and each known failure. `--junitxml` carries the key figures
as properties.
"""

import contextlib
import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from vllm_spyre_tests._base.log import escape_for_terminal
from vllm_spyre_tests._report import architectures, qualification_tables
from vllm_spyre_tests._report.causes import Cause
from vllm_spyre_tests._report.qualification import Qualification
from vllm_spyre_tests._report.rows import OUTCOMES, Row, by_precision
from vllm_spyre_tests._report.tally import Tally

HEADINGS = (
    *("backend", "mode", "model", "passed", "failed", "known", "inconclusive", "skipped"),
    *("tokens", "max error", "limit", "headroom"),
)
_BRIEF_HEADINGS = ("backend", "precision", "engines", *HEADINGS[3:9], "headroom", "smallest fault")
DETAILED_CAUSES = 40
_MAX_ROWS = 12
"""The terminal folds a table that has more rows than this."""
_MAX_LEFT_IDS, _MAX_LEFT_FUNCTIONS, _MAX_NAMES = 4, 4, 3


def cells(row: Row) -> list[str]:
    model = row.short_model
    if row.variant:
        model += f" ({row.variant})"
    counts = [str(row.outcomes[outcome]) for outcome in OUTCOMES]
    return [row.backend, row.mode, model, *counts, str(row.tokens), *row.figures()]


def terminal(tally: Tally, verbose: bool = False) -> str:
    if tally.release_verdict:
        return escape_for_terminal("\n".join(_qualified(tally)))
    is_brief = not verbose and len(tally.rows) > _MAX_ROWS
    lines = _in_brief(tally) if is_brief else _by_engine(tally)
    return escape_for_terminal("\n".join([*lines, *_remarks(tally)]))


def _by_engine(tally: Tally) -> Iterator[str]:
    rows, notes = tally.rows, dict[str, int]()
    engines = [[*HEADINGS, ""]]
    for row in rows:
        mark = f"[{notes.setdefault(row.note(), len(notes) + 1)}]" if row.note() else ""
        engines.append([*cells(row), mark])
    yield from aligned(engines, figures=range(3, len(HEADINGS)))
    yield from (f"[{number}] {note}" for note, number in notes.items())
    if by_architecture := architectures.table(rows):
        yield from ["", *aligned(by_architecture, figures=range(0)), ""]
    yield from _known_failures(tally)


def _qualified(tally: Tally) -> Iterator[str]:
    for engine in tally.qualifications.values():
        yield f"{engine.engine}: {len(engine.samples['quality'])} samples"
        for table in filter(None, _tables_of(engine)):
            yield from ["", *aligned(table, figures=range(0))]
        yield from ["", *qualification_tables.remarks(engine), ""]
    yield from (*_known_failures(tally), *_remarks(tally), *release_lines(tally))


def _tables_of(engine: Qualification) -> list[list[list[str]]]:
    return [qualification_tables.quality(engine), qualification_tables.speed(engine)]


def release_lines(tally: Tally) -> Iterator[str]:
    """Yield the reasons for the verdict of `qualify`, and then the verdict."""
    for engine in tally.qualifications.values():
        decision, reasons = engine.verdict()
        yield from (f"{engine.engine}: {decision}: {reason}" for reason in reasons)
        if decision == "cannot tell" and any(", limit " in reason for reason in reasons):
            yield "More --minutes would narrow the intervals."
        if engine.wrong_rounds:
            yield (
                "To find the cause, pass a failed round's file in the report's transcripts/ to "
                "`vllm-spyre-tests replay --diagnose`."
            )
    yield f"verdict: {tally.release_verdict}"


def describe_cause(cause: Cause, heading: str = "FAILED") -> str:
    """Describe one cause: its chosen failure in full, and then the other tests."""
    lines = [f"{heading} {cause.shown.id}", cause.shown.message, cause.others()]
    return escape_for_terminal("\n".join(filter(None, lines)))


def _in_brief(tally: Tally) -> Iterator[str]:
    rows = tally.rows
    table = [[*_BRIEF_HEADINGS]]
    for (backend, precision), group in by_precision(rows).items():
        outcomes = sum((row.outcomes for row in group), Counter[str]())
        counts = [len(group), *(outcomes[outcome] for outcome in OUTCOMES)]
        closest = max(group, key=lambda row: row.share_of_limit)
        headroom = "-" if outcomes["failed"] else closest.figures()[2]
        smallest = min(filter(None, (row.smallest_fault for row in group)), default=1)
        figures = [sum(row.tokens for row in group), headroom, f"{smallest:.1%}" * (smallest < 1)]
        table.append([backend, precision, *map(str, [*counts, *figures])])
    yield from aligned(table, figures=range(2, len(_BRIEF_HEADINGS)))
    if failed := [row for row in rows if row.outcomes["failed"]]:
        models = _some_of(list({row.short_model: None for row in failed}))
        modes = ", ".join({row.mode: None for row in failed})
        yield f"failed on {len(failed)} engine(s), with the models {models} and the modes {modes}"
    for backend, models_not_run in architectures.not_checked(rows).items():
        yield f"not supported or not checked on {backend}: {_some_of(models_not_run)}"
    if idle := [row for row in rows if row.outcomes.keys() == {"skipped"}]:
        tests = sum(row.outcomes["skipped"] for row in idle)
        yield f"{len(idle)} more engine(s) skipped all {tests} of their tests"
    if tally.known:
        faults = len({name for name, _ in tally.known})
        yield f"{tally.known.total()} test(s) show {faults} known failure(s), which fail no run"
    yield "-v, or report.html, shows each engine, each known failure and each reason to skip"


def _some_of(names: list[str]) -> str:
    more = len(names) - _MAX_NAMES
    return ", ".join(names[:_MAX_NAMES]) + (f" and {more} more" if more > 0 else "")


def _known_failures(tally: Tally) -> Iterator[str]:
    for (name, reason), count in sorted(tally.known.items()):
        yield f"known failure in {count} test(s): {name}: {reason}"


def aligned(rows: list[list[str]], figures: range) -> list[str]:
    """Lay out a table whose first row has the headings. The columns in `figures` align right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for index, heading in enumerate(rows[0]):
        table.add_column(Text(heading), justify="right" if index in figures else "left")
    for row in rows[1:]:
        table.add_row(*map(Text, row))
    Console(file=(output := io.StringIO()), width=240, color_system=None).print(table)
    return [line.rstrip() for line in output.getvalue().splitlines()]


def totals(tally: Tally) -> str:
    figures = tally.counts | {"tokens_checked": tally.summary["tokens_checked"]}
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in figures.items())


def _describe_left(ids: list[str]) -> str:
    """Name the tests that did not run: a few by id, and many by their commonest functions.

    `report.json` has all the ids.
    """
    names = [name.rpartition("::")[2] for name in ids]
    if len(names) > _MAX_LEFT_IDS:
        functions = Counter(name.partition("[")[0] for name in names)
        names = [f"{name} ({count})" for name, count in functions.most_common(_MAX_LEFT_FUNCTIONS)]
        if len(functions) > _MAX_LEFT_FUNCTIONS:
            names.append(f"and those of {len(functions) - _MAX_LEFT_FUNCTIONS} more functions")
    return f"NOT A WHOLE RUN: {len(ids)} test(s) left: {', '.join(names)}"


def _remarks(tally: Tally) -> Iterator[str]:
    for reason, count in sorted(tally.inconclusive.items()):
        yield f"inconclusive in {count} test(s): {reason}"
    yield from (coverage.summary() for coverage in tally.coverage)
    if tally.left:
        yield _describe_left(tally.left)
    yield from (f"CLAIM CONTRADICTED: {line}" for line in tally.contradictions)
    yield from (f"NOT CHECKED: {line}" for line in tally.blind_spots)
    yield from (f"NOT MEASURED: {line}" for line in tally.unmeasured)
    yield from (f"NOTICE: {notice}" for notice in tally.notices)
    if path := tally.versions.get("plugin_path"):
        yield f"plugin: {path}"
    if platform := tally.versions.get("platform"):
        yield f"platform: {platform}"
    if not tally.checked_something and (failed := tally.summary["failed"]):
        yield f"{failed} test(s) failed, and no test got a whole answer to check. The causes are above"
    elif not tally.checked_something:
        yield "NOTHING WAS CHECKED"


def write_job_summary(tally: Tally) -> None:
    engines = [[*HEADINGS, "note"], *([*cells(row), row.note()] for row in tally.rows)]
    causes = tally.causes.smallest_first()[:DETAILED_CAUSES]
    measured = [table for engine in tally.qualifications.values() for table in _tables_of(engine)]
    verdict = release_lines(tally) if tally.release_verdict else ()
    add_to_job_summary(
        "vllm-spyre-tests",
        tables=[engines, architectures.table(tally.rows), *measured],
        remarks=[*_known_failures(tally), *_remarks(tally), *verdict],
        details=[(c.shown.id, f"{c.shown.message[:3000]}\n{c.others()}") for c in causes],
    )


def plain(text: str) -> str:
    """Escape text for Markdown. An underscore within a word marks nothing up, so it stays."""
    special = r"[^\w ,.;:'()+-]|(?<![^\W_])_|_(?![^\W_])|^[+-]"
    return re.sub(special, lambda match: f"&#{ord(match[0])};", escape_for_terminal(text))


def markdown_table(rows: list[list[str]]) -> list[str]:
    head, *body = ["| " + " | ".join(map(plain, row)) + " |" for row in rows]
    return [head, "|---" * len(rows[0]) + "|", *body, ""]


def add_to_job_summary(
    title: str,
    tables: Iterable[list[list[str]]],
    remarks: Iterable[str],
    details: Iterable[tuple[str, str]] = (),
) -> None:
    """Append a section to GitHub's job summary. Outside GitHub Actions this does nothing."""
    if not (path := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    lines = [f"## {title}", ""]
    for table in filter(None, tables):
        lines += markdown_table(table)
    lines += [*(f"- {plain(remark)}" for remark in remarks), ""]
    for name, body_text in details:
        summary = f"<summary>{plain(name)}</summary>"
        lines += [f"<details>{summary}<pre>{plain(body_text)}</pre></details>", ""]
    with contextlib.suppress(OSError), Path(path).open("a", encoding="utf-8") as file:
        file.write("\n".join(lines) + "\n")
