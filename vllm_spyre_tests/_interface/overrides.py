"""Each method that overrides one of vLLM's accepts what vLLM passes to it.

A signature that differs is no fault by itself. There must be a call in vLLM's source that fits
vLLM's own method, and not the plugin's.
"""

import ast
import functools
import sys
from collections.abc import Iterator, Sequence
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

from vllm_spyre_tests._interface import guards
from vllm_spyre_tests._interface.sources import Function, Source, bindings, modules_in
from vllm_spyre_tests._interface.uses import Mismatch, misfit
from vllm_spyre_tests._interface.values import Defined, Values, definition_of, is_vllms

_Call = tuple[str, Sequence[Any], Sequence[ast.keyword]]
"""Its place, its arguments and its keywords."""


class Overrides:
    """Looks at each of the plugin's classes that has a base in vLLM."""

    def __init__(self, values: Values, sources: Sequence[Source]) -> None:
        self._values, self.count = values, 0
        nodes = [node for source in sources for node in ast.walk(source.tree)]
        self._constructed = {ast.unparse(n.func) for n in nodes if isinstance(n, ast.Call)}
        self._inherited = {base for c in values.classes for base in values.ancestry(c)[1:]}
        self._classes = [c for c in values.classes if c.source in sources]

    def mismatches(self) -> Iterator[Mismatch]:
        for own in self._classes:
            line = self._values.ancestry(own)
            theirs = [base for base in line if isinstance(base, type) and is_vllms(base)]
            if not theirs or guards.is_guarded(own.source, own.node):
                continue
            for name, (method, *others) in bindings(own.node).items():
                base = next((base for base in theirs if name in vars(base)), None)
                if base and isinstance(method, Function) and not others:
                    yield from self._of_a_method(own, method, base, theirs)
            if own not in self._inherited and None not in line:
                yield from _left_abstract(own, line, theirs)

    def _of_a_method(
        self, own: Defined, method: Function, base: type, theirs: Sequence[type]
    ) -> Iterator[Mismatch]:
        name, original = method.name, _original(base, method.name)
        if not (original and (signature := _signature(method))):
            return
        if name == "__init__" and (own.node.name in self._constructed or own in self._inherited):
            return  # it is the plugin that calls it
        self.count += 1
        if not any(misfit(signature, *shape) for shape in _extremes(original)):
            return
        calls = _calls_of(name, {base.__name__ for base in theirs})
        if name == "__init__":  # vLLM builds such a class from its name, and gives keywords
            calls = [
                ("its loader of classes", *_extremes(original)[-1]),
                *_calls_of(base.__name__, ()),
            ]
        for place, *shape in calls:
            if not misfit(original, *shape) and (why := misfit(signature, *shape)):
                whole = f"{base.__module__}.{base.__name__}.{name}"
                text = f"{own.node.name}.{name} does not take what vLLM passes in {place}: {why}"
                yield Mismatch(
                    "interface.override", own.source, method.lineno, whole, text, TypeError
                )
                return


def _left_abstract(own: Defined, line: Sequence[Any], theirs: Sequence[type]) -> Iterator[Mismatch]:
    defined = {name for c in line if isinstance(c, Defined) for name in bindings(c.node)}
    if "abstractmethod" in ast.unparse(own.node):
        return
    for base in theirs[:1]:
        for name in sorted(getattr(base, "__abstractmethods__", set()) - defined):
            whole = f"{base.__module__}.{base.__name__}.{name}"
            if not any(name in vars(c) and c not in base.__mro__ for c in line if type(c) is type):
                text = f"{own.node.name} lacks the abstract method {whole}"
                yield Mismatch(
                    "interface.override", own.source, own.node.lineno, whole, text, TypeError
                )


def _original(base: type, name: str) -> Signature | None:
    definition = definition_of(base)
    method, *_ = bindings(definition.node).get(name, [None]) if definition else [None]
    return _signature(method) if isinstance(method, Function) else None


def _signature(method: Function) -> Signature | None:
    """Without `self`. None for a property."""
    decorators, given = " ".join(map(ast.unparse, method.decorator_list)), method.args
    if any(word in decorators for word in ("property", "setter", "overload")):
        return None
    positional = [*given.posonlyargs, *given.args]
    defaults = [*[None] * (len(positional) - len(given.defaults)), *given.defaults]
    listed: list[tuple[ast.arg | None, Any, ast.expr | None]] = [
        *(
            (a, Parameter.POSITIONAL_OR_KEYWORD, d)
            for a, d in zip(positional, defaults, strict=True)
        ),
        (given.vararg, Parameter.VAR_POSITIONAL, None),
        *(
            (a, Parameter.KEYWORD_ONLY, d)
            for a, d in zip(given.kwonlyargs, given.kw_defaults, strict=True)
        ),
        (given.kwarg, Parameter.VAR_KEYWORD, None),
    ]
    first = int(bool(positional) and "staticmethod" not in decorators)
    return Signature(
        [Parameter(a.arg, kind, default=d or Parameter.empty) for a, kind, d in listed[first:] if a]
    )


def _extremes(signature: Signature) -> list[tuple[list[Any], list[ast.keyword]]]:
    """Calls that it takes: with all its arguments and with the fewest, by position and by name."""
    every = [p for p in signature.parameters.values() if p.kind.name[:3] != "VAR"]
    calls: list[tuple[list[Any], list[ast.keyword]]] = []
    for given in (every, [p for p in every if p.default is p.empty]):
        for count in (sum(p.kind is not p.KEYWORD_ONLY for p in given), 0):
            calls.append(
                (given[:count], [ast.keyword(p.name, ast.Constant(0)) for p in given[count:]])
            )
    return calls


@functools.cache
def _vllms_files() -> dict[str, tuple[Path, bytes]]:
    modules = modules_in("vllm", Path(sys.modules["vllm"].__path__[0]))
    return {name: (path, path.read_bytes()) for name, path in modules.items()}


def _calls_of(name: str, family: Any) -> list[_Call]:
    """A call on `self` counts only in a class of the `family`. Workers are called by a string."""
    found: list[_Call] = []
    for module, (path, text) in _vllms_files().items():
        if f"{name}(".encode() not in text and f'"{name}"'.encode() not in text:
            continue
        source = Source(module, path)
        for call in (node for node in source.parents if isinstance(node, ast.Call)):
            receiver, _, called = ast.unparse(call.func).rpartition(".")
            owners = {o.name for o in source.around(call) if isinstance(o, ast.ClassDef)}
            place = f"{module.replace('.', '/')}.py:{call.lineno}"
            if called == name and receiver != "super()" and bool(receiver) == bool(family):
                if receiver not in ("self", "cls") or owners.intersection(family):
                    found.append((place, call.args, call.keywords))
            elif called == "collective_rpc" and call.args and _is_the_text(call.args[0], name):
                found.append((place, *_passed_on(call)))
    return found


def _is_the_text(node: ast.expr, text: str) -> bool:
    return isinstance(node, ast.Constant) and node.value == text


def _passed_on(rpc: ast.Call) -> tuple[list[Any], list[ast.keyword]]:
    given = {keyword.arg: keyword.value for keyword in rpc.keywords}
    arguments = given.get("args", ast.Tuple([]))
    keywords = given.get("kwargs", ast.Dict([], []))
    named = [ast.keyword(None, keywords)]
    if isinstance(keywords, ast.Dict):
        named = [ast.keyword(getattr(key, "value", None), keywords) for key in keywords.keys]
    elif isinstance(keywords, ast.Call) and ast.unparse(keywords.func) == "dict":
        named = keywords.keywords
    return [*arguments.elts] if isinstance(arguments, ast.Tuple) else [
        ast.Starred(arguments)
    ], named
