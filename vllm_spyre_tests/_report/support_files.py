"""`support.md` has the support matrix in a form for a vendor's own docs, and `support.json` also
lists the tests behind each entry.

`support.json` has `format`, `complete`, `notices`, `versions` and `matrices`, with one matrix for
each `backend` and `plugin`. Each entry of its `features`, `pairs`, `architectures` and `fields` has
a `state`, a `claim` (the state that the backend or the user declares), `unusable` (for an
architecture, why the kit could not generate a model of it), its `known_failures`, and its `tests`
by state. A claim that the run did not test stays open. The claims are stored with each test, so the
command `judge` holds a recorded run to them too.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator

from vllm_spyre_tests._base import files
from vllm_spyre_tests._records.support import PAIRED
from vllm_spyre_tests._report.support import NOT_TESTED, Cell
from vllm_spyre_tests._report.tally import Tally
from vllm_spyre_tests._report.text import markdown_table, plain

_MAX_TESTS_NAMED = 3
_INTRODUCTION = (
    "Measured by vllm-spyre-tests against Hugging Face. A feature *works* if requests had it and "
    "every token was right, and *fails* if a wrong answer or a crash is put down to it. It is "
    "*refused* if the engine turns it down, and *ignored* if the engine answers as if it had not "
    "been asked. `support.json` lists every test."
)


def as_json(tally: Tally, complete: bool) -> str:
    matrices = [
        {"backend": backend, "plugin": plugin}
        | {
            title: {name: _entry(cell) for name, cell in table.items()}
            for title, table in matrix.tables().items()
        }
        for (backend, plugin), matrix in sorted(tally.support.items())
    ]
    head = {"format": files.FORMAT, "complete": complete, "matrices": matrices}
    return json.dumps(head | {"notices": list(tally.notices), "versions": tally.versions}, indent=1)


def _entry(cell: Cell) -> dict[str, object]:
    return {
        "state": cell.state,
        "claim": cell.claim,
        "unusable": cell.unusable,
        "known_failures": sorted(cell.known_failures),
        "tests": {state: list(tests) for state, tests in cell.tests.items() if tests},
    }


def as_markdown(tally: Tally, complete: bool) -> str:
    remarks = [*["This is not a whole run."] * (not complete), *tally.blind_spots, *tally.notices]
    versions = (f"{k} {v}" for k, v in tally.versions.items() if k != "plugin_path")
    lines = ["# Support matrix", "", _INTRODUCTION, "", plain(", ".join(versions)), ""]
    lines += [f"**{plain(remark)}**\n" for remark in remarks]
    for (backend, plugin), matrix in sorted(tally.support.items()):
        tables = matrix.tables()
        notable = {k: c for k, c in tables["pairs"].items() if c.state != "works" or c.claim}
        lines += [f"## {plain(plugin)} on the backend {plain(backend)}", ""]
        lines += _table("Feature", tables["features"])
        lines += _table("Architecture", tables["architectures"])
        lines += [*_grid(tables["pairs"]), *_table("Pair", notable)]
        lines += _fields(tables["fields"])
    return "\n".join(lines)


def _table(title: str, cells: dict[str, Cell]) -> list[str]:
    claims = any(cell.claim for cell in cells.values())
    rows = [[title, "Measured", *["Claimed"] * claims, "Tests"]]
    for name, cell in cells.items():
        rows.append([name, cell.state, *[cell.claim or ""] * claims, "; ".join(_tests(cell))])
    return markdown_table(rows) if cells else []


def _fields(cells: dict[str, Cell]) -> list[str]:
    """Return a table with a row for each of vLLM's classes and each state of its fields."""
    names = defaultdict(list)
    for name, cell in cells.items():
        interface, _, field = name.partition(".")
        names[interface, cell.state].append(field)
    rows = [[*key, ", ".join(names[key])] for key in sorted(names)]
    return markdown_table([["Request", "Measured", "Fields"], *rows]) if rows else []


def _tests(cell: Cell) -> Iterator[str]:
    for state, tests in sorted(cell.tests.items(), key=lambda entry: entry[0] != cell.state):
        if not tests:
            continue
        count = f"{state} in {len(tests)}"
        functions = (test.rpartition("::")[2].partition("[")[0] for test in tests)
        yield f"{count} ({_first_few(functions)})" if state == cell.state else count
    if cell.unusable:
        yield cell.unusable
    if cell.known_failures:
        yield f"known as {', '.join(sorted(cell.known_failures))}"


def _first_few(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:_MAX_TESTS_NAMED] + ["..."] * (len(distinct) > _MAX_TESTS_NAMED))


def _grid(pairs: dict[str, Cell]) -> list[str]:
    """Return the lower triangle of the table of pairs. A pair that no request had is empty."""
    states = {frozenset(k.split("+")): c.state for k, c in pairs.items() if c.state != NOT_TESTED}
    names = [name for name in PAIRED if any(name in pair for pair in states)]
    rows = [
        [row, *(states.get(frozenset((row, column)), "") for column in names[:number])]
        + [""] * (len(names) - 1 - number)
        for number, row in enumerate(names)
    ]
    if not rows:
        return []
    words = "Two features in one request. An empty cell was not tested."
    return [words, "", *markdown_table([["", *names[:-1]], *rows[1:]])]
