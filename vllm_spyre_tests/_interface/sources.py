"""Python source, and what binds each name in it."""

import ast
import functools
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

Function = ast.FunctionDef | ast.AsyncFunctionDef
Body = ast.Module | ast.ClassDef | Function | ast.Lambda
_BODIES = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Source:
    """One module. Raises `SyntaxError`."""

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path
        self.tree = ast.parse(path.read_bytes(), str(path))
        self.parents = {
            child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)
        }

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """All that it is part of, from the inside out."""
        while parent := self.parents.get(node):
            yield (node := parent)

    def scopes_of(self, node: ast.AST) -> Iterator[Body]:
        """Where a name that stands here is looked for. A method does not see its class's names."""
        bodies = [outer for outer in self.around(node) if isinstance(outer, _BODIES)]
        yield from bodies[:1]
        yield from (body for body in bodies[1:] if not isinstance(body, ast.ClassDef))
        yield self.tree

    def imported_from(self, node: ast.ImportFrom) -> str:
        package = self.name if self.path.name == "__init__.py" else self.name.rpartition(".")[0]
        return importlib.util.resolve_name("." * node.level + (node.module or ""), package)


@functools.cache
def bindings(body: Body) -> dict[str, list[ast.AST]]:
    """By name: the aliases, arguments, definitions and assigned names of this scope."""
    found: dict[str, list[ast.AST]] = defaultdict(list)
    waiting = list(ast.iter_child_nodes(body))
    while waiting:
        match node := waiting.pop():
            case ast.alias(name=name, asname=asname):
                found[asname or name.partition(".")[0]].append(node)
            case ast.arg(arg=name) | ast.Name(id=name, ctx=ast.Store()):
                found[name].append(node)
            case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
                found[node.name].append(node)
        if not isinstance(node, _BODIES):
            waiting += ast.iter_child_nodes(node)
    return dict(found)


@functools.cache
def members(definition: ast.ClassDef) -> dict[str, list[ast.AST]]:
    """What its body binds, and what its methods assign to `self`."""
    found = defaultdict(list, {name: [*nodes] for name, nodes in bindings(definition).items()})
    for node in ast.walk(definition):
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "cls"), ctx=ast.Store()):
                found[node.attr].append(node)
    return dict(found)


def modules_in(package: str, folder: Path) -> dict[str, Path]:
    """Without scripts and tests, which do things when they are imported."""
    found = {}
    for path in sorted(folder.rglob("*.py")):
        parts = [package, *path.relative_to(folder).with_suffix("").parts]
        aside = {"__main__", "tests", "conftest", "setup", "examples"} & {*parts}
        if all(map(str.isidentifier, parts)) and not aside:
            found[".".join(parts).removesuffix(".__init__")] = path
    return found


@functools.cache
def source_of(module: str) -> Source | None:
    """Of one that has been imported."""
    file = getattr(sys.modules.get(module), "__file__", None)
    return Source(module, Path(file)) if file and file.endswith(".py") else None
