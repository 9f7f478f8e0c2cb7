"""A plugin may guard code for one version of vLLM with an `if` or a `try`.

A type checker ignores such guards. This module works out which code runs with the installed vLLM,
and drops the mismatches (places where the plugin does not fit vLLM) in all other code.
"""

import ast
import builtins
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from vllm_spyre_tests._interface.sources import (
    Function,
    Mismatch,
    Plugin,
    Source,
    bindings,
    is_vllms,
)

_ASKS_ABOUT_VLLM = re.compile(
    r"version|hasattr|getattr|has_?(arg|param|kw)|signature|fields|argspec|find_spec|TYPE_CHECKING"
    r"|\b_*(is_|has_|use_)?vllm_?(\d|is|[gl][te])",
    re.IGNORECASE,
)
_LEAVES_THE_BLOCK = (ast.Return, ast.Raise, ast.Continue, ast.Break)


def in_code_that_runs(
    mismatches: Iterable[Mismatch], plugin: Plugin, sources: Sequence[Source]
) -> list[Mismatch]:
    by_node: dict[ast.AST, list[Mismatch]] = defaultdict(list)
    for mismatch in mismatches:
        by_node[mismatch.node].append(mismatch)
    walks = [_Walk(plugin, source, by_node) for source in sources]
    found = [mismatch for walk in walks for mismatch in walk.block(walk.source.tree.body)]
    reached = {node for walk in walks for node in walk.reached}
    unused = set(_functions_for_another_vllm(plugin, sources, reached))
    return [m for m in found if unused.isdisjoint(m.source.around(m.node))]


def is_guarded(source: Source, node: ast.AST) -> bool:
    """Say whether the node is inside any `try`, or inside an `if` that asks about vLLM."""
    return any(
        isinstance(outer, ast.Try) or (isinstance(outer, ast.If) and _is_guard(source, outer.test))
        for outer in source.around(node)
    )


class _Walk:
    """This walks the branches of one module that would run, and collects their mismatches."""

    def __init__(
        self, plugin: Plugin, source: Source, mismatches: dict[ast.AST, list[Mismatch]]
    ) -> None:
        self._plugin, self.source, self._mismatches = plugin, source, mismatches
        self.reached: list[ast.AST] = []
        """No guard keeps these nodes from running."""

    def block(self, nodes: Sequence[ast.AST]) -> list[Mismatch]:
        found: list[Mismatch] = []
        for index, node in enumerate(nodes):
            if not (isinstance(node, ast.If) and _is_guard(self.source, node.test)):
                found += self._node(node)
            elif _leaves(node.body) or _leaves(node.orelse):
                # What follows the `if` runs only after a branch that does not leave the block.
                rest = nodes[index + 1 :]
                sides = [s if _leaves(s) else [*s, *rest] for s in (node.body, node.orelse)]
                return found + self._either(node.test, *sides)
            else:
                found += self._either(node.test, node.body, node.orelse)
        return found

    def _node(self, node: ast.AST) -> list[Mismatch]:
        match node:
            case ast.IfExp() if _is_guard(self.source, node.test):
                return self._either(node.test, [node.body], [node.orelse])
            case ast.BoolOp(values=[first, *rest]) if _is_guard(self.source, first):
                sides = (rest, []) if isinstance(node.op, ast.And) else ([], rest)
                return self._either(first, *sides)
            case ast.Try():
                return self._try(node)
            case ast.With([ast.withitem(ast.Call() as call)]) if "suppress" in ast.unparse(call):
                return [m for m in self.block(node.body) if not _catches(call.args, m.error)]
        found = list(self._mismatches.get(node, ()))
        self.reached.append(node)
        for field, value in ast.iter_fields(node):
            # A wrong annotation either is never evaluated, or already fails the module's import.
            if field not in ("annotation", "returns"):
                parts = value if isinstance(value, list) else [value]
                found += self.block([part for part in parts if isinstance(part, ast.AST)])
        return found

    def _either(
        self, guard: ast.expr, if_so: Sequence[ast.AST], if_not: Sequence[ast.AST]
    ) -> list[Mismatch]:
        """Walk the branch that runs. If that is unknown, one branch without mismatches will do."""
        if (holds := self._evaluate(guard)) is not None:
            return self.block(if_so if holds else if_not)
        certain = len(self.reached)
        first, second = self.block(if_so), self.block(if_not)
        del self.reached[certain:]
        return first + second if first and second else []

    def _try(self, node: ast.Try) -> list[Mismatch]:
        """A mismatch that a handler catches counts only if that handler does not fit either."""
        fallbacks = [h for h in node.handlers if not isinstance(h.body[-1], ast.Raise)]
        found, caught = [], defaultdict(list)
        for mismatch in self.block(node.body):
            if handler := next((h for h in fallbacks if _catches([h.type], mismatch.error)), None):
                caught[handler].append(mismatch)
            else:
                found.append(mismatch)
        for handler, in_the_body in caught.items():
            if in_the_handler := self.block(handler.body):
                found += in_the_body + in_the_handler
        return found + self.block([] if caught else node.orelse) + self.block(node.finalbody)

    def _evaluate(self, guard: ast.expr) -> bool | None:
        """This gives None if the guard needs a function's own variables, or raises."""
        if ast.unparse(guard).endswith("TYPE_CHECKING"):
            return isinstance(guard, ast.UnaryOp)  # only `not TYPE_CHECKING` holds
        source = self.source
        names: dict[str, Any] = dict(getattr(sys.modules.get(source.name), "__dict__", {}))
        for name in (node for node in ast.walk(guard) if isinstance(node, ast.Name)):
            if is_vllms(value := self._plugin.value_of(source, name)):
                names[name.id] = value
            elif source.bindings_of(name) != bindings(source.tree).get(name.id, []):
                return None
        try:
            return bool(eval(compile(ast.Expression(guard), str(source.file), "eval"), names))
        except Exception:
            return None


def _leaves(block: Sequence[ast.AST]) -> bool:
    return bool(block) and isinstance(block[-1], _LEAVES_THE_BLOCK)


def _is_guard(source: Source, test: ast.expr) -> bool:
    """A guard asks about vLLM, or reads a flag that was set by asking or by trying an import."""
    if _ASKS_ABOUT_VLLM.search(ast.unparse(test)):
        return True
    for name in (node for node in ast.walk(test) if isinstance(node, ast.Name)):
        for binding in source.bindings_of(name):
            statement = source.parents[binding]
            block = source.parents.get(statement)
            value = ast.unparse(statement.value) if isinstance(statement, ast.Assign) else ""
            is_tried = isinstance(block, ast.Try) and block in source.tree.body
            is_imported_flag = isinstance(binding, ast.alias) and name.id.isupper()
            if _ASKS_ABOUT_VLLM.search(value) or is_tried or is_imported_flag:
                return True
    return False


def _catches(exceptions: Iterable[ast.expr | None], error: type[Exception]) -> bool:
    """None among the exceptions stands for a bare `except`."""
    for named in exceptions:
        for name in re.findall(r"\w+", ast.unparse(named) if named else "Exception"):
            caught = ImportError if name == "ModuleNotFoundError" else getattr(builtins, name, None)
            if isinstance(caught, type) and issubclass(error, caught):
                return True
    return False


def _functions_for_another_vllm(
    plugin: Plugin, sources: Sequence[Source], reached: set[ast.AST]
) -> Iterator[Function]:
    """Yield the functions that the plugin calls, but only from code that does not run."""
    mentions: dict[str, list[ast.AST]] = defaultdict(list)
    called_directly, functions = set(), []
    for source in sources:
        for node in source.nodes:
            match node:
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    bases = plugin.vllm_bases(source.class_around(node))
                    if not any(hasattr(base, node.name) for base in bases):  # or vLLM may call it
                        functions.append(node)
                case ast.Name(name) | ast.Attribute(ast.Name("self" | "cls"), name):
                    mentions[name].append(node)
                    called_directly.add(name)
                case ast.Attribute(attr=name):
                    mentions[name].append(node)
    functions = [function for function in functions if function.name in called_directly]
    while unused := [f for f in functions if f in reached and reached.isdisjoint(mentions[f.name])]:
        yield from unused
        reached = reached.difference(*map(ast.walk, unused))
