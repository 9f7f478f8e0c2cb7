"""The process that imports a plugin's modules, and reads them against the installed vLLM.

Every name that the plugin takes from vLLM must exist, inside functions too. Every override must
accept what vLLM passes to it, and every call into vLLM must fit its signature.

Code behind a version guard is read only if it runs with this vLLM. A guard is a `try` that falls
back, or a condition on a version, an attribute or a signature. Where the kit cannot work one out,
one of its two sides must fit. An object's type is known only from annotations and constructors, so
calls on other objects are not checked. A module that needs a library which is not installed is
read, but not imported.
"""

import ast
import contextlib
import importlib
import sys
import traceback
from collections.abc import Iterable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path

from vllm_spyre_tests._backends.base import package_folder
from vllm_spyre_tests._interface import guards
from vllm_spyre_tests._interface.overrides import Overrides
from vllm_spyre_tests._interface.sources import Source, modules_in
from vllm_spyre_tests._interface.uses import Mismatch, Uses
from vllm_spyre_tests._interface.values import Values
from vllm_spyre_tests._records.findings import Finding, Inspection


def main(wire: Connection) -> None:
    folder = wire.recv()
    sys.path.append(str(folder.parent))
    wire.send(inspections(package_folder(folder.name) or folder))  # as an engine would find it
    wire.poll(None)


def inspections(folder: Path) -> list[Inspection]:
    """Of the package in this folder."""
    with contextlib.suppress(Exception):  # as in an engine, vLLM is what imports the plugin first
        importlib.import_module("vllm.entrypoints.llm")
    modules, sources = modules_in(folder.name, folder), {}
    for name, path in modules.items():
        with contextlib.suppress(SyntaxError):  # its import tells of that
            sources[name] = Source(name, path)
    imports, unused = _imports(folder, modules, _only_under_guards(sources))
    values, used = Values(sources), [s for name, s in sources.items() if name not in unused]
    walks, overrides = [Uses(values, source) for source in used], Overrides(values, used)
    found = [mismatch for walk in walks for mismatch in walk.mismatches()]
    spare = guards.spare_functions(values, used, {node for walk in walks for node in walk.reached})
    found = [m for m in found if not any(m.line in lines for lines in spare[m.source])]
    found += overrides.mismatches()
    counts = {
        "name": sum(walk.names for walk in walks),
        "override": overrides.count,
        "call": sum(walk.calls for walk in walks),
    }
    return [imports, *(_inspection(folder, *counted, found) for counted in counts.items())]


def _inspection(folder: Path, kind: str, count: int, found: Iterable[Mismatch]) -> Inspection:
    own = sorted(
        {(m.source.path, m.line, m.text, m.name) for m in found if m.code == f"interface.{kind}"}
    )
    findings = [
        Finding(
            code=f"interface.{kind}", message=f"{_place(folder, path, line)}: {text}", words=name
        )
        for path, line, text, name in own
    ]
    return Inspection(name=f"{kind}s", count=count, findings=tuple(findings))


def _imports(
    folder: Path, modules: Mapping[str, Path], guarded: set[str]
) -> tuple[Inspection, set[str]]:
    """And the modules that are for another version of vLLM."""
    findings, notes, unused = dict[str, Finding](), [], set[str]()
    for name, path in modules.items():
        try:
            importlib.import_module(name)
        except (Exception, SystemExit) as error:
            words = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            package = (error.name or "") if isinstance(error, ModuleNotFoundError) else "vllm"
            if any(f"{name}.".startswith(f"{other}.") for other in guarded):
                unused.add(name)
            elif package.partition(".")[0] not in ("vllm", folder.name):
                notes.append(f"{name} was read and not imported, for want of {package}")
            else:
                place = _place(folder, *_where_raised(error, folder, path))
                message = f"{place}: importing {name} raised {words}"
                findings.setdefault(
                    place, Finding(code="interface.import", message=message, words=words)
                )
    count = len(modules) - len(notes) - len(unused)
    imports = Inspection(
        name="imports", count=count, findings=(*findings.values(),), notes=(*notes,)
    )
    return imports, unused


def _where_raised(error: BaseException, folder: Path, path: Path) -> tuple[Path, int]:
    """The last of the plugin's own lines."""
    frames = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        frames.append((error.filename or "", error.lineno))
    own = [(Path(file), line or 1) for file, line in frames if Path(file).is_relative_to(folder)]
    return own[-1] if own else (path, 1)


def _only_under_guards(sources: Mapping[str, Source]) -> set[str]:
    """The plugin's modules that it imports, but never whatever the version of vLLM."""
    guarded, plain = set[str](), set[str]()
    for source in sources.values():
        for alias, statement in source.parents.items():
            if not isinstance(alias, ast.alias):
                continue
            names = {alias.name}
            if isinstance(statement, ast.ImportFrom):
                names = {module := source.imported_from(statement), f"{module}.{alias.name}"}
            for_types = "TYPE_CHECKING" in ast.unparse(
                getattr(source.parents[statement], "test", alias)
            )
            if not for_types:
                (guarded if guards.is_guarded(source, alias) else plain).update(names)
    return {name for name in guarded - plain if "." in name} & sources.keys()


def _place(folder: Path, path: Path, line: int) -> str:
    return f"{path.relative_to(folder.parent)}:{line}"
