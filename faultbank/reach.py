"""Finds which tests of the default run reach each statement of the plugin's engine code.

The run has a copy of the plugin with a probe before each statement, and this module as a pytest
plugin. Whatever runs while an engine starts counts for all the tests of that engine.
"""

import ast
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from faultbank import probes
from faultbank.mutants import Mutant, engine_files, statements_in_functions
from faultbank.planting import copy_plugin
from vllm_spyre_tests._processes.logs import EngineLogs
from vllm_spyre_tests._pytest.items import spec_of
from vllm_spyre_tests._session.starting import Starter

_TRACED = "traced.txt"


@dataclass(frozen=True, kw_only=True)
class Reach:
    """What one green test runs, and how long it takes."""

    test: str
    engine: str
    backend: str
    seconds: float
    start_seconds: float
    statements: frozenset[int]
    """These run during the test's own requests."""
    at_start: frozenset[int]


class ReachMap:
    """The reach of every green test. A later run with the same folder traces only new tests."""

    def __init__(self, distribution: str, folder: Path) -> None:
        self._folder = folder
        self._numbers: dict[tuple[str, int], int] = {}
        self._trace(distribution)
        notes = _notes_in(folder)
        of_imports = probes.hits_in(str(folder / "imports"))[:]
        starts = defaultdict[str, set[int]](
            lambda: {n for n, has_run in enumerate(of_imports) if has_run}
        )
        start_seconds = dict[str, float]()
        for note in (note for note in notes if note["start_seconds"]):
            starts[note["engine"]].update(note["at_start"])
            start_seconds[note["engine"]] = note["start_seconds"]
        self.tests = [
            Reach(
                test=note["test"],
                engine=note["engine"],
                backend=note["backend"],
                seconds=note["seconds"] - note["start_seconds"],
                start_seconds=start_seconds.get(note["engine"], 0),
                statements=frozenset(note["statements"]),
                at_start=frozenset(starts[note["engine"]]),
            )
            for note in notes
            if note["is_green"]
        ]

    def reaching(self, mutant: Mutant) -> list[Reach]:
        """A change outside any function is reached by every test that runs a part of its file."""
        wanted = {
            number
            for (file, line), number in self._numbers.items()
            if file == mutant.file and mutant.statement in (None, line)
        }
        return [test for test in self.tests if wanted & test.statements or wanted & test.at_start]

    def _trace(self, distribution: str) -> None:
        parent = self._folder / f"plugin-{time.time_ns()}"
        plugin = copy_plugin(parent, distribution.replace("-", "_"))
        for file in engine_files(plugin):
            (plugin / file).write_text(self._with_probes(file, (plugin / file).read_text("utf-8")))
        variables = {
            "PYTHONPATH": os.pathsep.join(map(str, [parent, Path(__file__).parents[1]])),
            probes.VARIABLE: str(self._folder / "imports"),
        }
        green = (note["test"] for note in _notes_in(self._folder) if note["is_green"])
        (self._folder / _TRACED).write_text("\n".join(green))
        log = self._folder / "check.log"
        with log.open("w") as output:
            command = [sys.executable, "-m", "vllm_spyre_tests", "check", "-p", __name__]
            status = subprocess.call(
                command, env=os.environ | variables, stdout=output, stderr=output
            )
        if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            print(f"Only green tests count, and the default run has others. See {log}.")

    def _with_probes(self, file: str, source: str) -> str:
        tree = ast.parse(source)
        probed = statements_in_functions(tree)

        def with_probe(node: Any) -> Iterator[ast.stmt]:
            is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
            if node in probed and not is_docstring:
                number = self._numbers.setdefault((file, node.lineno), len(self._numbers))
                yield from ast.parse(f"faultbank.probes.hit({number})").body
            yield node

        for holder in list(ast.walk(tree)):
            for name in ("body", "orelse", "finalbody"):
                if isinstance(block := getattr(holder, name, None), list):
                    block[:] = [new for node in block for new in with_probe(node)]
        first = next((n for n, node in enumerate(tree.body) if not _must_lead(node)), 0)
        tree.body[first:first] = ast.parse("import faultbank.probes").body
        return ast.unparse(tree)


def _must_lead(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) or getattr(node, "module", None) == "__future__"


def _notes_in(folder: Path) -> list[dict[str, Any]]:
    """Return the latest note of each test."""
    paths = sorted(folder.glob("*.jsonl"), key=lambda path: path.stat().st_mtime)
    notes = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    return list({note["test"]: note for note in notes}.values())


class _Tracer:
    """The hooks of the pytest process that runs the tests."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._hits = folder, str(folder / f"hits-{os.getpid()}")
        self._note: dict[str, Any] = {}
        follow, start = EngineLogs.follow, Starter.start

        def follow_with_probes(*arguments: Any) -> dict[str, str]:
            return follow(*arguments) | {probes.VARIABLE: self._hits}

        def noted_start(*arguments: Any) -> Any:
            self._note["statements"] += probes.take(self._hits)
            began = time.monotonic()
            try:
                return start(*arguments)
            finally:
                self._note["start_seconds"] += time.monotonic() - began
                self._note["at_start"] += probes.take(self._hits)

        patch = pytest.MonkeyPatch()
        patch.setattr(EngineLogs, "follow", follow_with_probes)
        patch.setattr(Starter, "start", noted_start)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        done = set((self._folder / _TRACED).read_text().splitlines())
        items[:] = [item for item in items if item.nodeid not in done]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        spec, began = spec_of(item), time.monotonic()
        assert spec
        self._note = {"test": item.nodeid, "engine": spec.id, "backend": spec.backend.name}
        self._note |= {"statements": [], "at_start": [], "start_seconds": 0, "is_green": True}
        result = yield
        self._note["statements"] += probes.take(self._hits)
        with Path(f"{self._hits}.jsonl").open("a") as notes:
            print(json.dumps(self._note | {"seconds": time.monotonic() - began}), file=notes)
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._note["is_green"] = False


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Tracer(Path(os.environ[probes.VARIABLE]).parent))
