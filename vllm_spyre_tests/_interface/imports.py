"""Every plugin module must import, unless it is for another vLLM or needs a missing library."""

import ast
import importlib
import traceback
from pathlib import Path

from vllm_spyre_tests._interface import guards
from vllm_spyre_tests._interface.sources import Plugin
from vllm_spyre_tests._records.findings import Finding, Inspection


def import_every_module(plugin: Plugin) -> tuple[Inspection, set[str]]:
    """Return a record of the failed imports, and the modules that are for another version of vLLM.

    Those fail to import, and the plugin imports them only under a `try` or a version check.
    """
    findings, notes, for_another_vllm = dict[str, Finding](), [], set[str]()
    guarded = _imported_only_under_guards(plugin)
    for name, file in plugin.files.items():
        try:
            importlib.import_module(name)
        except (Exception, SystemExit) as error:
            words = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            # Any error but a missing module is treated as a mismatch with vLLM.
            package = (error.name or "") if isinstance(error, ModuleNotFoundError) else "vllm"
            if any(f"{name}.".startswith(f"{other}.") for other in guarded):
                for_another_vllm.add(name)
            elif package.partition(".")[0] not in ("vllm", plugin.folder.name):
                notes.append(f"{name} was read and not imported, for want of {package}")
            else:
                place = _last_line_in(plugin.folder, error) or f"{file}:1"
                message = f"{place}: importing {name} raised {words}"
                finding = Finding(code="interface.import", message=message, words=words)
                findings.setdefault(place, finding)
    count = len(plugin.files) - len(notes) - len(for_another_vllm)
    found = Inspection(name="imports", count=count, findings=(*findings.values(),), notes=(*notes,))
    return found, for_another_vllm


def _last_line_in(folder: Path, error: BaseException) -> str | None:
    frames = [(Path(f.filename), f.lineno) for f in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        frames.append((Path(error.filename or ""), error.lineno))
    for path, line in reversed(frames):
        if path.is_relative_to(folder):
            return f"{path.relative_to(folder.parent)}:{line or 1}"
    return None


def _imported_only_under_guards(plugin: Plugin) -> set[str]:
    """Return the submodules that the plugin imports only under a `try` or a check of vLLM."""
    guarded, plain = set[str](), set[str]()
    for source in plugin.sources.values():
        for alias in (node for node in source.nodes if isinstance(node, ast.alias)):
            statement, names = source.parents[alias], {alias.name}
            if isinstance(statement, ast.ImportFrom):
                names = {module := source.imported_from(statement), f"{module}.{alias.name}"}
            block = source.parents[statement]
            if not (isinstance(block, ast.If) and "TYPE_CHECKING" in ast.unparse(block.test)):
                (guarded if guards.is_guarded(source, alias) else plain).update(names)
    return {name for name in guarded - plain if "." in name} & plugin.sources.keys()
