"""`check -m interface` starts no engine. It imports the plugin's modules, and checks their source
against the installed vLLM.

Every name that the plugin takes from vLLM must exist, inside functions too. Every override must
accept what vLLM passes to it, and every call into vLLM must fit its signature.

The kit also runs the type checker `ty`, and keeps the errors that concern vLLM. Your `ignore`
comments have no effect on it. Code behind a version guard, such as a `try` that falls back, is
checked only if it would run with this vLLM.
"""

# `ty` checks the attributes and methods of each object whose type it can infer, and the user's own
# configuration of it has no effect. If it does not work, the tests of names and calls are
# inconclusive. A guard may also be a condition on a version, an attribute or a signature. If the
# kit cannot tell which branch runs, one of the two must fit vLLM. A module that needs a library
# which is not installed is checked, but not imported.

import contextlib
import importlib
import sys
from collections.abc import Iterable
from multiprocessing.connection import Connection
from pathlib import Path

from vllm_spyre_tests._base.packages import package_folder
from vllm_spyre_tests._interface import guards, imports, overrides, type_checker, uses
from vllm_spyre_tests._interface.sources import Mismatch, Plugin
from vllm_spyre_tests._records.findings import Finding, Inspection


def main(connection: Connection) -> None:
    """This runs in a process of its own, because it imports vLLM and the plugin."""
    folder = connection.recv()
    sys.path.append(str(folder.parent))
    # The package is looked up as an engine would find it.
    connection.send(_inspections(package_folder(folder.name) or folder))
    connection.poll(None)  # Stay alive until the parent closes the connection.


def _inspections(folder: Path) -> list[Inspection]:
    """Return how many imports, names, overrides and calls were read, and the findings (faults)."""
    with contextlib.suppress(Exception):  # as in an engine, vLLM is what imports the plugin first
        importlib.import_module("vllm.entrypoints.llm")
    plugin = Plugin(folder)
    imported, for_another_vllm = imports.import_every_module(plugin)
    sources = [source for name, source in plugin.sources.items() if name not in for_another_vllm]
    try:
        errors, notes = type_checker.errors_about_vllm(plugin), []
    except type_checker.Unusable as why:
        errors, notes = [], [f"the kit could not read {folder.name} with ty: {why}"]
    found = [*uses.of_what_is_imported(plugin), *uses.of_objects(plugin, errors)]
    found = guards.in_code_that_runs(found, plugin, sources)
    names, calls = (0, 0) if notes else uses.count_names_and_calls(plugin, sources)
    methods, wrong_overrides = overrides.check(plugin, sources)
    return [
        imported,
        Inspection(name="names", count=names, findings=_findings("name", found), notes=(*notes,)),
        Inspection(
            name="overrides", count=methods, findings=_findings("override", wrong_overrides)
        ),
        Inspection(name="calls", count=calls, findings=_findings("call", found), notes=(*notes,)),
    ]


def _findings(kind: str, mismatches: Iterable[Mismatch]) -> tuple[Finding, ...]:
    distinct = {
        (m.source.file, m.node.lineno, m.text, m.name) for m in mismatches if m.kind == kind
    }
    return tuple(
        Finding(code=f"interface.{kind}", message=f"{file}:{line}: {text}", words=name)
        for file, line, text, name in sorted(distinct)
    )
