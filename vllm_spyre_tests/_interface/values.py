"""What an expression of the plugin stands for, as far as imports, annotations and constructors tell.

vLLM's modules, classes and functions are the real objects. The plugin's are only read, since a
module that no longer imports has the most to tell. None means that the value is not known.
"""

import ast
import importlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from vllm_spyre_tests._interface.sources import Function, Source, bindings, members, source_of

_COLLECTIONS = {"list", "List", "deque", "set", "Sequence", "Iterable"}
_MAPPINGS = {"dict", "Dict", "Mapping"}
_WRAPPERS = {"Optional", "ClassVar", "Final", "Annotated", "SkipValidation"}


class Missing(Exception):
    """vLLM does not have it. `error` is what Python would raise."""

    def __init__(self, name: str, error: type[Exception]) -> None:
        super().__init__(name)
        self.name, self.error = name, error


@dataclass(frozen=True)
class Defined:
    """A class or a function, as its source has it."""

    source: Source
    node: ast.ClassDef | Function


@dataclass(frozen=True)
class Instance:
    """Of a class. For `super()`, its members are looked for from the second class on."""

    of: type | Defined
    start: int = 0


@dataclass(frozen=True)
class Bound:
    """A method of vLLM's, whose first argument is given."""

    function: Any


@dataclass(frozen=True)
class Container:
    """What it gives when it is indexed, and unless it is a mapping, when it is looped over."""

    item: Any
    is_mapping: bool


def is_vllms(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return isinstance(name, str) and name.partition(".")[0] == "vllm"


def definition_of(value: Any) -> Defined | None:
    if isinstance(value, Defined):
        return value
    if not (source := source_of(getattr(value, "__module__", None) or "")):
        return None
    node: Any = source.tree
    for name in getattr(value, "__qualname__", "").split("."):
        found = bindings(node).get(name, ())
        if not (node := next((n for n in found if isinstance(n, ast.ClassDef | Function)), None)):
            return None
    return Defined(source, node)


class Values:
    """Infers values in one plugin's modules."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self._sources, self._open = sources, set[object]()
        nodes = [(source, node) for source in sources.values() for node in ast.walk(source.tree)]
        self.classes = [Defined(s, node) for s, node in nodes if isinstance(node, ast.ClassDef)]
        self._patched = set[str]()
        """Attributes that the plugin adds to others' objects."""
        for _, node in nodes:
            match node:
                case ast.Attribute(ctx=ast.Store()) if ast.unparse(node.value) != "self":
                    self._patched.add(node.attr)
                case ast.Call(func=ast.Name(id="setattr"), args=[_, ast.Constant(str(name)), _]):
                    self._patched.add(name)

    def of(self, source: Source, node: ast.AST) -> Any:
        """Raises `Missing` only for the node itself: its parts tell of their own."""
        match node:
            case ast.Name(id=name):
                scopes = (bindings(body) for body in source.scopes_of(node))
                return self._agreed(source, next((s[name] for s in scopes if name in s), ()))
            case ast.Attribute():
                return self.member(self.quietly(source, node.value), node.attr)
            case ast.Await():
                return self.quietly(source, node.value)
            case ast.Subscript() if not isinstance(node.slice, ast.Slice):
                whole = self.quietly(source, node.value)
                return whole.item if isinstance(whole, Container) else None
            case ast.Call(func=ast.Name(id="super"), args=[]):
                owner = self._owner(source, node)
                return owner and Instance(owner, start=1)
            case ast.Call(func=ast.Name(id="cast"), args=[annotation, _]):
                return self._annotated(source, annotation, node)
            case ast.Call():
                return self._result(self.quietly(source, node.func))
            case ast.alias():
                return self._imported(source, node)
        return None

    def quietly(self, source: Source, node: ast.AST) -> Any:
        if node in self._open:  # it is defined by itself
            return None
        self._open.add(node)
        try:
            return self.of(source, node)
        except Missing:
            return None
        finally:
            self._open.remove(node)

    def member(self, value: Any, name: str) -> Any:
        if isinstance(value, Source):
            own = self._sources.get(f"{value.name}.{name}")
            return own or self._agreed(value, bindings(value.tree).get(name, ()))
        if isinstance(value, ModuleType):
            return self._of_a_module(value, name) if is_vllms(value) else None
        holder = value.of if isinstance(value, Instance) else value
        if not isinstance(holder, type | Defined):
            return None
        line = self.ancestry(holder)[value.start if isinstance(value, Instance) else 0 :]
        for ancestor in line:
            if ancestor is None or name in _names_of(ancestor):
                return ancestor and self._of_a_class(ancestor, name, value)
        theirs = [ancestor for ancestor in line if isinstance(ancestor, type)]
        if any(map(is_vllms, theirs)) and not self._may_have(holder, name):
            base = next(filter(is_vllms, theirs))
            raise Missing(f"{base.__module__}.{base.__name__}.{name}", AttributeError)
        return None

    def ancestry(self, value: Any) -> list[type | Defined | None]:
        """In the order in which members are looked for. None is a base that is not known."""
        if isinstance(value, type):
            return list(value.__mro__)
        if not (isinstance(value, Defined) and isinstance(value.node, ast.ClassDef)):
            return [None]
        line: list[type | Defined | None] = [value]
        for base in value.node.bases:
            base = base.value if isinstance(base, ast.Subscript) else base
            known = self.quietly(value.source, base)
            line += self.ancestry(known) if known != value else [None]
        return list(dict.fromkeys(reversed(line)))[::-1]  # a shared base comes last

    def overrides(self, source: Source, method: Function) -> bool:
        """Whether another library may call it, as one of its own class's."""
        line = self.ancestry(owner)[1:] if (owner := self._owner(source, method)) else []
        return any(isinstance(base, type) and hasattr(base, method.name) for base in line)

    def _may_have(self, holder: type | Defined, name: str) -> bool:
        """An object may be of a subclass, be patched, or make its attributes up."""
        if name in self._patched or hasattr(holder, name):
            return True
        if any("__getattr__" in _names_of(c) for c in filter(None, self.ancestry(holder))):
            return True
        lines = (line for line in map(self.ancestry, self.classes) if holder in line)
        relatives = {c for line in [*lines, *map(self.ancestry, _subclasses(holder))] for c in line}
        return any(not relative or name in _names_of(relative) for relative in relatives)

    def _of_a_class(self, ancestor: type | Defined, name: str, value: Any) -> Any:
        found = vars(ancestor).get(name) if isinstance(ancestor, type) else None
        if isinstance(ancestor, type) and not is_vllms(ancestor):
            return None
        if isinstance(found, classmethod | staticmethod):
            return getattr(ancestor, name)
        if inspect.isfunction(found):
            return Bound(found) if isinstance(value, Instance) else found
        definition = definition_of(ancestor)
        if not (definition and isinstance(definition.node, ast.ClassDef)):
            return None
        return self._agreed(definition.source, members(definition.node).get(name, ()))

    def _of_a_module(self, module: ModuleType, name: str) -> Any:
        try:
            return getattr(module, name)
        except AttributeError:
            if name in self._patched:
                return None
        except Exception:  # it is there, and is made on first use
            return None
        if not hasattr(module, "__path__"):
            raise Missing(f"{module.__name__}.{name}", AttributeError)
        return self.module(f"{module.__name__}.{name}", AttributeError)

    def module(self, name: str, error: type[Exception] = ImportError) -> Any:
        if name.partition(".")[0] not in ("vllm", "abc", "typing"):
            return self._sources.get(name)
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as absent:
            if f"{name}.".startswith(f"{absent.name}."):
                raise Missing(name, error) from None
        except Exception:  # it is there, and needs what this machine lacks
            pass
        return None

    def _imported(self, source: Source, alias: ast.alias) -> Any:
        if not isinstance(statement := source.parents[alias], ast.ImportFrom):
            whole = self.module(alias.name)
            return whole if alias.asname else self.module(alias.name.partition(".")[0])
        module = self.module(source.imported_from(statement))
        if isinstance(module, ModuleType) and not is_vllms(module):  # for `ABC` and `Generic`
            return getattr(module, alias.name, None)
        try:
            return None if alias.name == "*" else self.member(module, alias.name)
        except Missing as missing:
            raise Missing(missing.name, ImportError) from None

    def _agreed(self, source: Source, nodes: Iterable[ast.AST]) -> Any:
        """The value of a name that these bind: by its annotation, or else if all give the same."""
        found = []
        for node in nodes:
            parent = source.parents[node]
            if isinstance(parent, ast.AnnAssign):
                return self._annotated(source, parent.annotation, parent)
            if isinstance(node, ast.arg) and node.annotation:
                return self._annotated(source, node.annotation, parent)
            if not (isinstance(parent, ast.Assign) and ast.unparse(parent.value) == "None"):
                found.append(self._bound(source, node, parent))
        same = all(v is found[0] or (type(v) in _OURS and v == found[0]) for v in found)
        return found[0] if found and same else None

    def _bound(self, source: Source, node: ast.AST, parent: ast.AST) -> Any:
        match node, parent:
            case ast.alias(), _:
                return self.quietly(source, node)
            case ast.FunctionDef(
                decorator_list=[ast.Name("property"), *_], returns=ast.expr() as r
            ), _:
                return self._annotated(source, r, node)
            case ((ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef()) as defined, _):
                if source.name in self._sources:
                    return Defined(source, defined)
                return getattr(self.module(source.name), defined.name, None)
            case ast.arg(arg="self" | "cls" as name), _:
                owner = self._owner(source, node)
                return owner and (Instance(owner) if name == "self" else owner)
            case _, ast.Assign(value=value) | ast.NamedExpr(value=value):
                return self.quietly(source, value)
            case _, ast.For(iter=whole) | ast.comprehension(iter=whole):
                known = self.quietly(source, whole)
                return known.item if isinstance(known, Container) and not known.is_mapping else None
        return None

    def _owner(self, source: Source, node: ast.AST) -> Any:
        owner = next((o for o in source.around(node) if isinstance(o, ast.ClassDef)), None)
        return owner and self._bound(source, owner, source.parents[owner])

    def _result(self, callee: Any) -> Any:
        if isinstance(callee, type):
            return Instance(callee)
        callee = callee.function if isinstance(callee, Bound) else callee
        if not (isinstance(callee, Defined) or is_vllms(callee)):
            return None
        if not (definition := definition_of(callee)):
            return None
        if isinstance(node := definition.node, ast.ClassDef):
            return Instance(definition)
        return node.returns and self._annotated(definition.source, node.returns, node)

    def _annotated(self, source: Source, annotation: ast.expr, place: ast.AST) -> Any:
        """A value of this type. Of a union, only `X | None` is known."""
        match annotation:
            case ast.Constant(str(text)) if text.replace(".", "").isidentifier():
                parsed = ast.parse(text, mode="eval").body
                source.parents |= dict.fromkeys(ast.walk(parsed), place)
                return self._annotated(source, parsed, place)
            case ast.BinOp(left=only, right=ast.Constant(None)):
                return self._annotated(source, only, place)
            case ast.Subscript(value=generic, slice=inner):
                kind = ast.unparse(generic).rpartition(".")[2]
                parts = inner.elts if isinstance(inner, ast.Tuple) else [inner]
                if kind in _WRAPPERS:
                    return self._annotated(source, parts[0], place)
                if kind in _COLLECTIONS | _MAPPINGS:
                    item = self._annotated(source, parts[-1], place)
                    return item and Container(item, is_mapping=kind in _MAPPINGS)
                return None
        named = self.quietly(source, annotation)
        return self._result(named) if None not in self.ancestry(named)[:1] else None


_OURS = (Defined, Instance, Bound, Container)


def _names_of(holder: type | Defined) -> set[str]:
    definition = definition_of(holder)
    node = definition.node if definition else None
    names = {*members(node)} if isinstance(node, ast.ClassDef) else set()
    return names | vars(holder).keys() if isinstance(holder, type) else names


def _subclasses(holder: type | Defined) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(holder) if isinstance(holder, type) else []
    for subclass in subclasses:
        yield from (subclass, *_subclasses(subclass))
