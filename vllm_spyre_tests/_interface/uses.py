"""Each name that the plugin takes from vLLM must exist, and each call must fit its signature.

What the plugin imports is looked up in the real vLLM, because the type checker `ty` grants any name
to a lazy module such as `vllm.envs`, and any arguments to a cached function. What the plugin does
with objects is left to `ty`.
"""

import ast
import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_spyre_tests._interface.sources import (
    Mismatch,
    Missing,
    Plugin,
    Source,
    bindings,
    dotted_name,
    is_vllms,
)
from vllm_spyre_tests._interface.type_checker import MISSING_ARGUMENT, MISSING_ATTRIBUTE, Error


@dataclass(frozen=True)
class Call:
    """This is the shape of one call. A `*args` is an `ast.Starred`, and a `**kwargs` is None."""

    place: str
    positional: Sequence[Any]
    keywords: Sequence[str | None]

    @classmethod
    def of(cls, node: ast.Call, place: str = "") -> "Call":
        return cls(place, node.args, [keyword.arg for keyword in node.keywords])

    def error_with(self, signature: inspect.Signature) -> str:
        """This gives the text of the `TypeError` that the call would raise, or an empty one."""
        plain = [argument for argument in self.positional if not isinstance(argument, ast.Starred)]
        named = dict.fromkeys(filter(None, self.keywords))
        is_complete = len(plain) == len(self.positional) and None not in self.keywords
        try:
            (signature.bind if is_complete else signature.bind_partial)(*plain, **named)
        except TypeError as error:
            return str(error)
        return ""


def of_what_is_imported(plugin: Plugin) -> Iterator[Mismatch]:
    for source in plugin.sources.values():
        for node in source.nodes:
            if isinstance(node, ast.alias | ast.Attribute):
                yield from _missing_from_a_module(plugin, source, node)
            elif isinstance(node, ast.Call):
                yield from _wrong_call_of_an_import(plugin, source, node)


def of_objects(plugin: Plugin, errors: Iterable[Error]) -> Iterator[Mismatch]:
    """This leaves out the errors of `ty` that Python need not raise, and names the others."""
    for error in errors:
        if error.rule == MISSING_ATTRIBUTE:
            yield from _missing_from_an_object(plugin, error)
        else:
            yield from _wrong_call_of_a_method(plugin, error)


def count_names_and_calls(plugin: Plugin, sources: Sequence[Source]) -> tuple[int, int]:
    """Count the checked names and calls. `ty` does not say how many more it checked on objects."""
    names = calls = 0
    for source in sources:
        for node in source.nodes:
            match node:
                case ast.alias():
                    names += is_vllms(plugin.value_of(source, node))
                case ast.Call(func=ast.Attribute(value=ast.Call(func=ast.Name("super")))):
                    calls += bool(plugin.vllm_bases(source.class_around(node)))
                case ast.Call(func=callee):
                    holder = callee.value if isinstance(callee, ast.Attribute) else callee
                    calls += is_vllms(plugin.value_of(source, holder))
    return names, calls


def _missing_from_a_module(
    plugin: Plugin, source: Source, node: ast.alias | ast.Attribute
) -> Iterator[Mismatch]:
    try:
        plugin.resolve(source, node)
    except Missing as missing:
        name, error = str(missing), ImportError if isinstance(node, ast.alias) else AttributeError
        if name.rpartition(".")[2] not in _patched_attributes(plugin):
            yield Mismatch("name", source, node, name, f"vLLM has no {name}", error)


def _wrong_call_of_an_import(plugin: Plugin, source: Source, call: ast.Call) -> Iterator[Mismatch]:
    callee = plugin.value_of(source, call.func)
    if is_vllms(callee) and (inspect.isroutine(callee) or inspect.isclass(callee)):
        with contextlib.suppress(TypeError, ValueError):  # it has no signature
            if why := Call.of(call).error_with(inspect.signature(callee)):
                yield _wrong_call(source, call, callee, why)


def _missing_from_an_object(plugin: Plugin, error: Error) -> Iterator[Mismatch]:
    """`ty` goes by the declared class, but the object may be patched or be of a subclass."""
    node, source = error.node, error.source
    if not (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)):
        return
    printed_type = error.message.partition("`")[2].partition("`")[0]
    if printed_type.startswith(("Self@", "type[Self@", "<super")):  # `self`, `cls` or `super()`
        classes: list[Any] = [source.class_around(node)]
    else:
        classes = [cls for name in _class_names(printed_type) for cls in _classes(plugin, name)]
    bases = [base for cls in classes for base in plugin.vllm_bases(cls)]
    if not bases or node.attr in _patched_attributes(plugin):
        return
    relatives = [] if printed_type.startswith("<super") else _relatives(plugin, classes)
    # None is a base that could not be resolved, and so may have any attribute.
    if not any(cls is None or node.attr in _attributes(cls) for cls in [*bases, *relatives]):
        name = f"{dotted_name(bases[0])}.{node.attr}"
        yield Mismatch("name", source, node, name, f"vLLM has no {name}", AttributeError)


def _wrong_call_of_a_method(plugin: Plugin, error: Error) -> Iterator[Mismatch]:
    """`ty` points at the call if an argument is missing, and otherwise at the wrong argument."""
    source = error.source
    call = error.node if error.rule == MISSING_ARGUMENT else source.parents[error.node]
    named = re.search(r"`(\w+)\.(\w+)`", error.message)
    if named and isinstance(call, ast.Call) and not is_vllms(plugin.value_of(source, call.func)):
        class_name, method_name = named.groups()
        methods = (getattr(cls, method_name, None) for cls in _classes(plugin, class_name))
        if method := next((m for m in methods if inspect.isroutine(m) and is_vllms(m)), None):
            yield _wrong_call(source, call, method, error.message)


def _wrong_call(source: Source, call: ast.Call, callee: Any, why: str) -> Mismatch:
    name, parameters = dotted_name(callee), ", ".join(inspect.signature(callee).parameters)
    return Mismatch(
        "call", source, call, name, f"the call does not fit {name}({parameters}): {why}"
    )


def _class_names(printed_type: str) -> list[str]:
    """`Request | None` and `type[Request]` name that class, and `list[Request]` does not."""
    outermost = printed_type.replace("type[", "").partition("[")[0]
    return re.findall(r"(?<![~\w])\w+", outermost)


@functools.cache
def _classes(plugin: Plugin, name: str) -> list[Any]:
    """Return each class of this name, the plugin's and its imports first. `ty` prints no module."""
    aliases = ((s, n) for s in plugin.sources.values() for n in s.nodes if isinstance(n, ast.alias))
    imported = [plugin.value_of(source, alias) for source, alias in aliases if alias.name == name]
    loaded = [
        vars(m).get(name) for key, m in list(sys.modules.items()) if m and key.startswith("vllm.")
    ]
    vllms = [cls for cls in [*imported, *loaded] if isinstance(cls, type) and is_vllms(cls)]
    return [*(own for own in plugin.classes if own.name == name), *dict.fromkeys(vllms)]


def _relatives(plugin: Plugin, classes: Sequence[Any]) -> set[Any]:
    """These are the classes, their subclasses in vLLM and in the plugin, and all their bases."""
    family = [*classes]
    for member in family:
        family += type.__subclasses__(member) if isinstance(member, type) else []
    family += [own for own in plugin.classes if set(classes) & set(plugin.ancestry(own))]
    return {base for member in family for base in plugin.ancestry(member)}


@functools.cache
def _attributes(cls: type | ast.ClassDef) -> set[str]:
    """A class has what its body binds, and what its methods assign to `self`."""
    if isinstance(cls, ast.ClassDef):
        dotted = [n for n in ast.walk(cls) if isinstance(n, ast.Attribute)]
        stores = [n for n in dotted if isinstance(n.ctx, ast.Store)]
        return {*bindings(cls), *(n.attr for n in stores if ast.unparse(n.value) == "self")}
    with contextlib.suppress(OSError, TypeError, SyntaxError):  # the class has no source
        if is_vllms(cls):
            return {*vars(cls), *_attributes(ast.parse(inspect.getsource(cls)).body[0])}
    return set(vars(cls))


@functools.cache
def _patched_attributes(plugin: Plugin) -> set[str]:
    """The plugin sets these attributes on objects other than `self`."""
    patched = set()
    for source in plugin.sources.values():
        for node in source.nodes:
            match node:
                case ast.Attribute(ctx=ast.Store()) if ast.unparse(node.value) != "self":
                    patched.add(node.attr)
                case ast.Call(func=ast.Name("setattr"), args=[_, ast.Constant(str(name)), _]):
                    patched.add(name)
    return patched
