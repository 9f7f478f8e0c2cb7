"""The summary as text: for the terminal, and for a GitHub job.

With over 12 engines the terminal folds the table, to a row for each backend, mode and kind of
limit, with the figures of the closest call. A red row has those of its wrong requests, and no
headroom. `-v`, the page and the job summary have a row for each engine. A run of three or more
architectures ends with the state of each. `--junitxml` carries the key figures as properties.
"""

import contextlib
import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from vllm_spyre_tests._base.log import harmless
from vllm_spyre_tests._report import architectures
from vllm_spyre_tests._report.causes import Cause
from vllm_spyre_tests._report.rows import OUTCOMES, Row, folded
from vllm_spyre_tests._report.tally import Tally

HEADINGS = (
    *("backend", "mode", "model", "passed", "failed", "known", "inconclusive", "skipped"),
    *("tokens", "max error", "limit", "headroom"),
)
DETAILED_CAUSES = 40
_MOST_ROWS = 12
"""With more, the terminal gets them folded."""
_LEFT_BY_ID, _LEFT_FUNCTIONS, _SKIP_REASONS = 4, 4, 2


def cells(row: Row) -> list[str]:
    model = row.short_model
    if row.variant:
        model += f" ({row.variant})"
    counts = [str(row.outcomes[outcome]) for outcome in OUTCOMES]
    return [row.backend, row.mode, model, *counts, str(row.tokens), *row.figures()]


def terminal(tally: Tally, verbose: bool = False) -> str:
    rows = tally.rows
    brief = not verbose and len(rows) > _MOST_ROWS
    notes: dict[str, int] = {}
    engines = [[*HEADINGS, ""]]
    for row in folded(rows) if brief else rows:
        mark = f"[{notes.setdefault(row.note(), len(notes) + 1)}]" if row.note() else ""
        engines.append([*cells(row), mark])
    lines = aligned(engines, figures=range(3, len(HEADINGS)))
    lines += [f"[{number}] {note}" for note, number in notes.items()]
    lines += _sharpness(rows)
    if brief:
        lines += [*architectures.lines(rows), *_in_brief(tally)]
    else:
        if by_architecture := architectures.table(rows):
            lines += ["", *aligned(by_architecture, figures=range(0)), ""]
        lines += _known_failures(tally)
    return harmless("\n".join([*lines, *_remarks(tally)]))


def told(cause: Cause, heading: str = "FAILED") -> str:
    lines = [f"{heading} {cause.shown.id}", cause.shown.message, cause.others()]
    return harmless("\n".join(filter(None, lines)))


def _in_brief(tally: Tally) -> Iterator[str]:
    idle = [row for row in tally.rows if row.outcomes.keys() == {"skipped"}]
    if idle:
        reasons = Counter(row.skip_reason.partition("\n")[0][:60] for row in idle)
        shown = "; ".join(reason for reason, _ in reasons.most_common(_SKIP_REASONS))
        more = "; ..." if len(reasons) > _SKIP_REASONS else ""
        tests = sum(row.outcomes["skipped"] for row in idle)
        yield f"{len(idle)} more engine(s) skipped all {tests} of their tests: {shown}{more}"
    if tally.known:
        ids = sorted({name for name, _ in tally.known})
        yield f"known failures in {tally.known.total()} test(s): {', '.join(ids)}"
    yield "-v, or report.html, shows each engine and each reason"


def _sharpness(rows: list[Row]) -> Iterator[str]:
    """One line, with the sharpest engine of each format."""
    best: dict[str, Row] = {}
    for row in sorted((r for r in rows if r.smallest_fault), key=lambda r: r.smallest_fault or 0):
        best.setdefault(row.precision, row)
    if best:
        each = (f"{r.smallest_fault:.1%} in {name} ({r.short_model})" for name, r in best.items())
        yield f"smallest fault that would have shown in a typical layer: {', '.join(each)}"


def _known_failures(tally: Tally) -> Iterator[str]:
    for (name, reason), count in sorted(tally.known.items()):
        yield f"known failure in {count} test(s): {name}: {reason}"


def aligned(rows: list[list[str]], figures: range) -> list[str]:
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


def _left(ids: list[str]) -> str:
    """A few by id, and of many the commonest functions. `report.json` has them all."""
    names = [name.rpartition("::")[2] for name in ids]
    if len(names) > _LEFT_BY_ID:
        functions = Counter(name.partition("[")[0] for name in names)
        names = [f"{name} ({count})" for name, count in functions.most_common(_LEFT_FUNCTIONS)]
        if len(functions) > _LEFT_FUNCTIONS:
            names.append(f"and those of {len(functions) - _LEFT_FUNCTIONS} more functions")
    return f"NOT A WHOLE RUN: {len(ids)} test(s) left: {', '.join(names)}"


def _remarks(tally: Tally) -> Iterator[str]:
    for reason, count in sorted(tally.inconclusive.items()):
        yield f"inconclusive in {count} test(s): {reason}"
    if tally.left:
        yield _left(tally.left)
    yield from (f"CLAIM CONTRADICTED: {line}" for line in tally.contradictions)
    yield from (f"NOT CHECKED: {line}" for line in tally.blind_spots)
    yield from (f"NOTICE: {notice}" for notice in tally.notices)
    if path := tally.versions.get("plugin_path"):
        yield f"plugin: {path}"
    if platform := tally.versions.get("platform"):
        yield f"platform: {platform}"
    if not tally.checked_something:
        yield "NOTHING WAS CHECKED"


def write_job_summary(tally: Tally) -> None:
    engines = [[*HEADINGS, "note"], *([*cells(row), row.note()] for row in tally.rows)]
    causes = tally.causes.smallest_first()[:DETAILED_CAUSES]
    add_to_job_summary(
        "vllm-spyre-tests",
        tables=[engines, architectures.table(tally.rows)],
        remarks=[*_known_failures(tally), *_remarks(tally)],
        details=[(c.shown.id, f"{c.shown.message[:3000]}\n{c.others()}") for c in causes],
    )


def plain(text: str) -> str:
    """For Markdown, in which it stays text. An underscore within a word marks nothing up."""
    special = r"[^\w ,.;:'()+-]|(?<![^\W_])_|_(?![^\W_])|^[+-]"
    return re.sub(special, lambda match: f"&#{ord(match[0])};", harmless(text))


def markdown_table(rows: list[list[str]]) -> list[str]:
    head, *body = ["| " + " | ".join(map(plain, row)) + " |" for row in rows]
    return [head, "|---" * len(rows[0]) + "|", *body, ""]


def add_to_job_summary(
    title: str,
    tables: Iterable[list[list[str]]],
    remarks: Iterable[str],
    details: Iterable[tuple[str, str]] = (),
) -> None:
    """On GitHub, and nowhere else."""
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
