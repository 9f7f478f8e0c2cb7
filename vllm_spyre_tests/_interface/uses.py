"""Each name that a module takes from vLLM exists, and each call into vLLM fits its signature."""

import ast
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm_spyre_tests._interface import guards
from vllm_spyre_tests._interface.sources import Source
from vllm_spyre_tests._interface.values import Bound, Missing, Values, is_vllms

_LEAVES = (ast.Return, ast.Raise, ast.Continue, ast.Break)


@dataclass(frozen=True)
class Mismatch:
    """One place in the plugin that does not fit vLLM."""

    code: str
    source: Source
    line: int
    name: str
    """vLLM's."""
    text: str
    error: type[Exception]


def misfit(signature: inspect.Signature, arguments: Sequence[Any], call: Sequence[Any]) -> str:
    """Why a call with these arguments and keywords is a `TypeError`, or nothing."""
    plain = [a for a in arguments if not isinstance(a, ast.Starred)]
    named = {keyword.arg: None for keyword in call if keyword.arg}
    is_whole = len(plain) == len(arguments) and len(named) == len(call)
    try:
        (signature.bind if is_whole else signature.bind_partial)(*plain, **named)
    except TypeError as error:
        return str(error)
    return ""


class Uses:
    """Walks the code of one module that runs with the installed vLLM."""

    def __init__(self, values: Values, source: Source) -> None:
        self._values, self._source = values, source
        self.names = self.calls = 0
        """How many were looked at."""
        self.reached: list[ast.AST] = []
        """The nodes that no guard keeps from running."""

    def mismatches(self) -> list[Mismatch]:
        return self._in_all(self._source.tree.body)

    def _in_all(self, nodes: Sequence[ast.AST]) -> list[Mismatch]:
        found: list[Mismatch] = []
        for index, node in enumerate(nodes):
            if isinstance(node, ast.If) and guards.is_guard(self._source, node.test):
                sides: list[list[ast.AST]] = [[*node.body], [*node.orelse]]
                if any(side and isinstance(side[-1], _LEAVES) for side in sides):
                    for side in sides:  # what follows belongs to the side that stays
                        side += [] if side and isinstance(side[-1], _LEAVES) else nodes[index + 1 :]
                    return found + self._in_either(node.test, *sides)
                found += self._in_either(node.test, *sides)
            else:
                found += self._in(node)
        return found

    def _in_either(
        self, guard: ast.expr, if_so: Sequence[ast.AST], if_not: Sequence[ast.AST]
    ) -> list[Mismatch]:
        """Where the kit cannot tell which side runs, one of them must fit."""
        if (holds := guards.outcome(self._values, self._source, guard)) is not None:
            return self._in_all(if_so if holds else if_not)
        certain = len(self.reached)
        first, second = self._in_all(if_so), self._in_all(if_not)
        del self.reached[certain:]
        return list(dict.fromkeys(first + second)) if first and second else []

    def _in(self, node: ast.AST) -> list[Mismatch]:
        source = self._source
        match node:
            case ast.IfExp() if guards.is_guard(source, node.test):
                return self._in_either(node.test, [node.body], [node.orelse])
            case ast.BoolOp(values=[first, *rest]) if guards.is_guard(source, first):
                sides = (rest, []) if isinstance(node.op, ast.And) else ([], rest)
                return self._in_either(first, *sides)
            case ast.Try():
                return self._in_a_try(node)
            case ast.With(items=[ast.withitem(ast.Call() as call)]) if "suppress" in ast.unparse(
                call
            ):
                return [
                    m for m in self._in_all(node.body) if not guards.catches(call.args, m.error)
                ]
        found = self._at(node)
        self.reached.append(node)
        for field, value in ast.iter_fields(node):
            if field not in ("annotation", "returns"):  # those that are evaluated fail the import
                parts = value if isinstance(value, list) else [value]
                found += self._in_all([part for part in parts if isinstance(part, ast.AST)])
        return found

    def _in_a_try(self, node: ast.Try) -> list[Mismatch]:
        fallbacks = [h for h in node.handlers if not isinstance(h.body[-1], ast.Raise)]
        found, taken = [], dict[ast.ExceptHandler, list[Mismatch]]()
        for mismatch in self._in_all(node.body):
            if handler := next(
                (h for h in fallbacks if guards.catches([h.type], mismatch.error)), None
            ):
                taken.setdefault(handler, []).append(mismatch)
            else:
                found.append(mismatch)
        for handler, caught in taken.items():
            if of_the_fallback := self._in_all(handler.body):  # then neither way fits
                found += caught + of_the_fallback
        return found + self._in_all([] if taken else node.orelse) + self._in_all(node.finalbody)

    def _at(self, node: ast.AST) -> list[Mismatch]:
        values, source = self._values, self._source
        if isinstance(node, ast.Call):
            return self._call(node, values.quietly(source, node.func))
        if not isinstance(node, ast.alias | ast.Attribute):
            return []
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            return []
        try:
            value = values.of(source, node)
        except Missing as missing:
            self.names += 1
            text = f"vLLM has no {missing.name}"
            return [
                Mismatch("interface.name", source, node.lineno, missing.name, text, missing.error)
            ]
        holder = values.quietly(source, node.value) if isinstance(node, ast.Attribute) else value
        self.names += is_vllms(getattr(holder, "of", holder))
        return []

    def _call(self, call: ast.Call, callee: Any) -> list[Mismatch]:
        function = callee.function if isinstance(callee, Bound) else callee
        if not (is_vllms(function) and (inspect.isroutine(function) or inspect.isclass(function))):
            return []
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):
            return []
        self.calls += 1
        arguments = [callee, *call.args] if isinstance(callee, Bound) else call.args
        if not (why := misfit(signature, arguments, call.keywords)):
            return []
        name = f"{function.__module__}.{function.__qualname__}"
        text = f"the call does not fit {name}({', '.join(signature.parameters)}): {why}"
        return [Mismatch("interface.call", self._source, call.lineno, name, text, TypeError)]
