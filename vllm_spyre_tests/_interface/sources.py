"""This module parses a plugin, and follows its names to vLLM's modules, classes and functions.

vLLM's modules are imported, so their members are real objects. The plugin's modules are only
parsed, so that one which no longer imports can still be checked.
"""

import ast
import contextlib
import functools
import importlib
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

Function = ast.FunctionDef | ast.AsyncFunctionDef
_Scope = ast.Module | ast.ClassDef | Function | ast.Lambda
_SCRIPTS_AND_TESTS = {"__main__", "tests", "conftest", "setup", "examples"}
"""These are left out, because they do things when they are imported."""


class Source:
    """This is one parsed module. `file` is relative to the folder that holds the package."""

    def __init__(self, name: str, file: Path, text: bytes) -> None:
        self.name, self.file, self.text = name, file, text
        self.tree = ast.parse(text, str(file))
        self.nodes = list(ast.walk(self.tree))
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """This yields the nodes that contain the given one, from the inside out."""
        while parent := self.parents.get(node):
            yield (node := parent)

    def class_around(self, node: ast.AST) -> ast.ClassDef | None:
        return next((outer for outer in self.around(node) if isinstance(outer, ast.ClassDef)), None)

    def bindings_of(self, name: ast.Name) -> list[ast.AST]:
        """This finds what binds the name where it stands. A method does not see its class's names."""
        innermost, *outer = (node for node in self.around(name) if isinstance(node, _Scope))
        scopes = [innermost, *(scope for scope in outer if not isinstance(scope, ast.ClassDef))]
        return next((found[name.id] for found in map(bindings, scopes) if name.id in found), [])

    def imported_from(self, node: ast.ImportFrom) -> str:
        package = self.name if self.file.name == "__init__.py" else self.name.rpartition(".")[0]
        return importlib.util.resolve_name("." * node.level + (node.module or ""), package)


@dataclass(frozen=True)
class Mismatch:
    """This is one place where the plugin does not fit vLLM."""

    kind: Literal["name", "override", "call"]
    source: Source
    node: ast.stmt | ast.expr | ast.alias
    name: str
    """This is the dotted name in vLLM, which a known failure can match."""
    text: str
    error: type[Exception] = TypeError
    """Python would raise this at `node`. A `try` excuses the mismatch only if it catches this."""


class Missing(Exception):
    """vLLM lacks the module, or the module's member, whose dotted name is the argument."""


class Plugin:
    """This holds the parsed modules of one package."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.files = folder, modules_in(folder)
        self.sources: dict[str, Source] = {}
        for name, file in self.files.items():
            with contextlib.suppress(SyntaxError):  # the module's import reports that
                self.sources[name] = Source(name, file, (folder.parent / file).read_bytes())
        self.classes = {
            node: source
            for source in self.sources.values()
            for node in source.nodes
            if isinstance(node, ast.ClassDef)
        }
        self._resolving = set[ast.AST]()

    def ancestry(self, cls: Any) -> list[Any]:
        """This lists a class and its bases, with None for a base that cannot be resolved."""
        if isinstance(cls, type):
            return list(cls.__mro__)
        if not isinstance(cls, ast.ClassDef):
            return [None]
        line: list[Any] = [cls]
        for base in cls.bases:
            plain = base.value if isinstance(base, ast.Subscript) else base
            resolved = self.value_of(self.classes[cls], plain)
            line += [None] if resolved is cls else self.ancestry(resolved)
        return list(dict.fromkeys(reversed(line)))[::-1]  # a shared base comes last

    def vllm_bases(self, cls: Any) -> list[type]:
        return [base for base in self.ancestry(cls) if isinstance(base, type) and is_vllms(base)]

    def value_of(self, source: Source, node: ast.AST) -> Any:
        """This is `resolve`, but it gives None for a missing name or a circular definition."""
        if node in self._resolving:
            return None
        self._resolving.add(node)
        try:
            return self.resolve(source, node)
        except Missing:
            return None
        finally:
            self._resolving.remove(node)

    def resolve(self, source: Source, node: ast.AST) -> Any:
        """This follows imports and dotted names, and gives None where those do not lead anywhere.

        It raises `Missing` only if the last part of the name is the one that vLLM lacks.
        """
        match node, source.parents.get(node):
            case ast.ClassDef(), _:
                return node
            case ast.Name(ctx=ast.Load()) as name, _:
                return self._common_value(source, source.bindings_of(name))
            case ast.Name(), ast.Assign(value=value):
                return self.value_of(source, value)
            case ast.Attribute(value=module, attr=member, ctx=ast.Load()), _:
                return self._member(self.value_of(source, module), member)
            case ast.alias(name=member), ast.ImportFrom() as statement if member != "*":
                return self._member(self._module(source.imported_from(statement)), member)
            case ast.alias(name=dotted, asname=asname), ast.Import():
                whole = self._module(dotted)
                return whole if asname else self._module(dotted.partition(".")[0])
        return None

    def _common_value(self, source: Source, nodes: list[ast.AST]) -> Any:
        """A name has a value if all its bindings agree, apart from any that set it to None."""
        values = [self.value_of(source, n) for n in nodes if not _sets_none(source.parents[n])]
        return values[0] if values and all(value is values[0] for value in values) else None

    def _module(self, name: str) -> Source | ModuleType | None:
        if name.partition(".")[0] in ("vllm", "abc", "typing"):  # for the bases ABC and Generic
            return _import_if_possible(name)
        return self.sources.get(name)

    def _member(self, module: Any, name: str) -> Any:
        if isinstance(module, Source):
            submodule = self.sources.get(f"{module.name}.{name}")
            return submodule or self._common_value(module, bindings(module.tree).get(name, []))
        if not isinstance(module, ModuleType):
            return None
        try:
            return getattr(module, name)
        except AttributeError:
            return _import_if_possible(f"{module.__name__}.{name}") if is_vllms(module) else None
        except Exception:  # the member exists, and could not be made on first use
            return None


def _sets_none(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Assign) and ast.unparse(statement.value) == "None"


def _import_if_possible(name: str) -> ModuleType | None:
    """This gives None for a module that exists, but needs something that this machine lacks."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as absent:
        if f"{name}.".startswith(f"{absent.name}."):
            raise Missing(name) from None
    except Exception:
        pass
    return None


def is_vllms(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return isinstance(name, str) and name.partition(".")[0] == "vllm"


def dotted_name(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}"


@functools.cache
def bindings(scope: _Scope) -> dict[str, list[ast.AST]]:
    """This maps each name of the scope to its imports, arguments, definitions and assignments."""
    found: dict[str, list[ast.AST]] = defaultdict(list)
    waiting = list(ast.iter_child_nodes(scope))
    while waiting:
        match node := waiting.pop():
            case ast.alias(name=name, asname=asname):
                found[asname or name.partition(".")[0]].append(node)
            case ast.arg(arg=name) | ast.Name(id=name, ctx=ast.Store()):
                found[name].append(node)
            case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
                found[node.name].append(node)
        if not isinstance(node, _Scope):
            waiting += ast.iter_child_nodes(node)
    return dict(found)


def modules_in(folder: Path) -> dict[str, Path]:
    """This maps the name of each module in a package to its path, relative to `folder.parent`."""
    found = {}
    for path in sorted(folder.rglob("*.py")):
        file = path.relative_to(folder.parent)
        parts = file.with_suffix("").parts
        if all(map(str.isidentifier, parts)) and _SCRIPTS_AND_TESTS.isdisjoint(parts):
            found[".".join(parts).removesuffix(".__init__")] = file
    return found


def vllm_folder() -> Path:
    return Path(sys.modules["vllm"].__path__[0])
