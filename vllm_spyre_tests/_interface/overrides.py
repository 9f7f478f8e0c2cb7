"""Each method that overrides one of vLLM's must accept what vLLM passes to it.

The type checker `ty` reports every override whose types differ, and most of those work. Here an
override is wrong only if vLLM's source has a call that fits vLLM's own method, and does not fit the
plugin's.
"""

import ast
import functools
import inspect
from collections.abc import Iterator, Sequence
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

from vllm_spyre_tests._interface import guards
from vllm_spyre_tests._interface.sources import (
    Function,
    Mismatch,
    Plugin,
    Source,
    bindings,
    dotted_name,
    modules_in,
    vllm_folder,
)
from vllm_spyre_tests._interface.uses import Call


def check(plugin: Plugin, sources: Sequence[Source]) -> tuple[int, list[Mismatch]]:
    """The first result is the number of overrides that were checked."""
    inherited = {base for own in plugin.classes for base in plugin.ancestry(own)[1:]}
    called = {ast.unparse(n.func) for s in sources for n in s.nodes if isinstance(n, ast.Call)}
    count, found = 0, list[Mismatch]()
    for own, source in plugin.classes.items():
        bases = plugin.vllm_bases(own)
        # A class behind a version check or a `try` may be meant for another release of vLLM.
        if not bases or source not in sources or guards.is_guarded(source, own):
            continue
        for name, (method, *redefinitions) in bindings(own).items():
            base = next((base for base in bases if name in vars(base)), None)
            if not base or redefinitions or not isinstance(method, Function):
                continue
            if name == "__init__" and (own.name in called or own in inherited):
                continue  # it is the plugin that calls it
            if (original := _vllms_signature(base, name)) and (signature := _signature(method)):
                count += 1
                if why := _call_that_breaks(signature, original, name, base, bases):
                    text = f"{own.name}.{name} does not take what vLLM passes in {why}"
                    found += [Mismatch("override", source, method, _member(base, name), text)]
        for name in [] if own in inherited else _abstract_methods_left(own, plugin):
            text = f"{own.name} lacks the abstract method {name}"
            found += [Mismatch("override", source, own, name, text)]
    return count, found


def _member(cls: type, name: str) -> str:
    return f"{dotted_name(cls)}.{name}"


def _abstract_methods_left(own: ast.ClassDef, plugin: Plugin) -> list[str]:
    ancestry, base = plugin.ancestry(own), plugin.vllm_bases(own)[0]
    if None in ancestry or "abstractmethod" in ast.unparse(own):
        return []
    left = set(getattr(base, "__abstractmethods__", ()))
    for cls in set(ancestry) - set(base.__mro__):
        left -= set(bindings(cls) if isinstance(cls, ast.ClassDef) else vars(cls))
    return [_member(base, name) for name in left]


def _call_that_breaks(
    signature: Signature, original: Signature, name: str, base: type, bases: Sequence[type]
) -> str:
    """This gives the place and the error of the first call that fits only the original."""
    extremes = _extreme_calls(original)
    if not any(call.error_with(signature) for call in extremes):
        return ""  # there is no need to search vLLM
    if name == "__init__":  # vLLM builds such a class from its name, and gives keywords
        calls = [extremes[-1], *_calls_in_vllm(base.__name__, ())]
    else:
        calls = list(_calls_in_vllm(name, [base.__name__ for base in bases]))
    for call in calls:
        if not call.error_with(original) and (error := call.error_with(signature)):
            return f"{call.place}: {error}"
    return ""


def _vllms_signature(base: type, name: str) -> Signature | None:
    """This leaves out `self`. It gives None for a property, and for a generated `__init__`."""
    member = vars(base)[name]
    function = inspect.unwrap(getattr(member, "__func__", member))
    if not inspect.isfunction(function) or function.__code__.co_filename.startswith("<"):
        return None
    parameters = list(inspect.signature(function).parameters.values())
    return Signature(parameters if isinstance(member, staticmethod) else parameters[1:])


def _signature(method: Function) -> Signature | None:
    """This leaves out `self`, and gives None for a property."""
    decorators, given = " ".join(map(ast.unparse, method.decorator_list)), method.args
    if any(word in decorators for word in ("property", "setter", "overload")):
        return None
    positional = [*given.posonlyargs, *given.args]
    defaults = [*[None] * (len(positional) - len(given.defaults)), *given.defaults]
    kinds: list[tuple[Any, Sequence[ast.arg | None], Sequence[ast.expr | None]]] = [
        (Parameter.POSITIONAL_OR_KEYWORD, positional, defaults),
        (Parameter.VAR_POSITIONAL, [given.vararg], [None]),
        (Parameter.KEYWORD_ONLY, given.kwonlyargs, given.kw_defaults),
        (Parameter.VAR_KEYWORD, [given.kwarg], [None]),
    ]
    parameters = [
        Parameter(argument.arg, kind, default=default or Parameter.empty)
        for kind, arguments, their_defaults in kinds
        for argument, default in zip(arguments, their_defaults, strict=True)
        if argument
    ]
    takes_self = positional and "staticmethod" not in decorators
    return Signature(parameters[1:] if takes_self else parameters)


def _extreme_calls(signature: Signature) -> list[Call]:
    """These calls have all the arguments or only the required ones, by position or by name."""
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    every = [p for p in signature.parameters.values() if p.kind not in variadic]
    return [
        Call("its loader of classes", given[:by_position], [p.name for p in given[by_position:]])
        for given in (every, [p for p in every if p.default is p.empty])
        for by_position in (sum(p.kind is not p.KEYWORD_ONLY for p in given), 0)
    ]


@functools.cache
def _vllms_texts() -> dict[tuple[str, Path], bytes]:
    folder = vllm_folder()
    return {
        (m, file): (folder.parent / file).read_bytes() for m, file in modules_in(folder).items()
    }


def _calls_in_vllm(name: str, classes: Sequence[str]) -> Iterator[Call]:
    """This finds the calls of a method of these classes, or with no classes, of a plain name."""
    for (module, file), text in _vllms_texts().items():
        if f"{name}(".encode() not in text and f'"{name}"'.encode() not in text:
            continue
        source = Source(module, file, text)
        for call in (node for node in source.nodes if isinstance(node, ast.Call)):
            receiver, _, called = ast.unparse(call.func).rpartition(".")
            place = f"{source.file}:{call.lineno}"
            if called == name and receiver != "super()" and bool(receiver) == bool(classes):
                owner = source.class_around(call)
                if receiver not in ("self", "cls") or (owner and owner.name in classes):
                    yield Call.of(call, place)
            elif (
                called == "collective_rpc" and call.args and ast.unparse(call.args[0]) == repr(name)
            ):
                yield _call_on_a_worker(place, call)


def _call_on_a_worker(place: str, rpc: ast.Call) -> Call:
    """vLLM calls a worker's method as `collective_rpc("name", args=(...), kwargs={...})`."""
    given = {keyword.arg: keyword.value for keyword in rpc.keywords}
    args = given.get("args", ast.Tuple([]))
    positional = args.elts if isinstance(args, ast.Tuple) else [ast.Starred(args)]
    match given.get("kwargs", ast.Dict([], [])):
        case ast.Dict(keys=keys):
            return Call(place, positional, [getattr(key, "value", None) for key in keys])
        case ast.Call(func=ast.Name("dict"), keywords=keywords):
            return Call(place, positional, [keyword.arg for keyword in keywords])
    return Call(place, positional, [None])
