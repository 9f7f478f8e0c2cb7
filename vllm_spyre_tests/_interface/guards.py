"""The ways in which a plugin runs code for one version of vLLM and not for another."""

import ast
import builtins
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from vllm_spyre_tests._interface.sources import Function, Source, bindings
from vllm_spyre_tests._interface.values import Values, is_vllms

_ASKS = re.compile(
    r"version|hasattr|getattr|has_?(arg|param|kw)|signature|fields|argspec|find_spec|TYPE_CHECKING"
    r"|\b_*(is_|has_|use_)?vllm_?(\d|is|[gl][te])",
    re.IGNORECASE,
)


def is_guard(source: Source, test: ast.expr) -> bool:
    """It asks about vLLM itself, or reads a flag that was set by asking, or by trying an import."""
    if _ASKS.search(ast.unparse(test)):
        return True
    for name in (node for node in ast.walk(test) if isinstance(node, ast.Name)):
        scope = next((s for s in map(bindings, source.scopes_of(name)) if name.id in s), {})
        for binding in scope.get(name.id, ()):
            statement = source.parents[binding]
            if isinstance(statement, ast.Assign) and _ASKS.search(ast.unparse(statement.value)):
                return True
            tried = source.parents.get(statement)
            if (
                isinstance(tried, ast.Try | ast.ExceptHandler)
                and source.parents[tried] is source.tree
            ):
                return True
            if isinstance(binding, ast.alias) and name.id.isupper():
                return True
    return False


def outcome(values: Values, source: Source, guard: ast.expr) -> bool | None:
    """What it gives with the installed vLLM. None if that takes a function's own variables."""
    if ast.unparse(guard).endswith("TYPE_CHECKING"):
        return isinstance(guard, ast.UnaryOp)
    names: dict[str, Any] = dict(getattr(sys.modules.get(source.name), "__dict__", {}))
    for name in (node for node in ast.walk(guard) if isinstance(node, ast.Name)):
        if is_vllms(value := values.quietly(source, name)):
            names[name.id] = value
        elif any(name.id in bindings(scope) for scope in [*source.scopes_of(name)][:-1]):
            return None
    try:
        return bool(eval(compile(ast.Expression(guard), str(source.path), "eval"), names))
    except Exception:
        return None


def catches(exceptions: Iterable[ast.expr | None], error: type[Exception]) -> bool:
    """None is a bare `except`."""
    for named in exceptions:
        for name in re.findall(r"\w+", ast.unparse(named) if named else "Exception"):
            caught = ImportError if name == "ModuleNotFoundError" else getattr(builtins, name, None)
            if isinstance(caught, type) and issubclass(error, caught):
                return True
    return False


def is_guarded(source: Source, node: ast.AST) -> bool:
    return any(
        isinstance(outer, ast.Try) or (isinstance(outer, ast.If) and is_guard(source, outer.test))
        for outer in source.around(node)
    )


def spare_functions(
    values: Values, sources: Sequence[Source], reached: Collection[ast.AST]
) -> dict[Source, list[range]]:
    """The lines of those that the plugin calls, but only from code for another version of vLLM."""
    mentions, functions = defaultdict(list), []
    for source in sources:
        for node in source.parents:
            if isinstance(node, Function):
                functions.append((source, node))
            elif isinstance(node, ast.Name | ast.Attribute):
                mentions[node.id if isinstance(node, ast.Name) else node.attr].append(node)
    spare, live = defaultdict(list), set(reached)
    while unused := [
        (source, function)
        for source, function in functions
        if function in live
        and any(
            ast.unparse(getattr(m, "value", m)) in (function.name, "self", "cls")
            for m in mentions[function.name]
        )
        and live.isdisjoint(mentions[function.name])
        and not values.overrides(source, function)
    ]:
        for source, function in unused:
            live.difference_update(ast.walk(function))
            spare[source].append(range(function.lineno, (function.end_lineno or 0) + 1))
    return spare
