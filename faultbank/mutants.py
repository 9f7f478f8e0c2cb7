"""Draws random one-line changes to a plugin's engine code, with Cosmic Ray's operators."""

import ast
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from faultbank.planting import Patch

_ENGINE_FILES = re.compile(
    r"scheduler|runner|worker|sample|loader|platform|attention|custom_ops|pool/"
)
_Position = tuple[int, int]


class Mutant(Patch):
    """A change that nobody chose."""

    line: int
    statement: int | None
    """The first line of the statement that it changes. It is None outside a function's body."""
    before: str
    after: str


def engine_files(plugin: Path) -> list[str]:
    """Name the files of the plugin's scheduler, runner, worker, sampler, loader, platform and layers.

    A module that no other one mentions, such as a helper for the plugin's tests, is left out.
    """
    texts = {
        str(path.relative_to(plugin)): path.read_text("utf-8") for path in plugin.rglob("*.py")
    }
    return [
        name
        for name in sorted(filter(_ENGINE_FILES.search, texts))
        if any(Path(name).stem in text for other, text in texts.items() if other != name)
    ]


def draw(plugin: Path, count: int, seed: int) -> list[Mutant]:
    """Draw places in the code with equal chances, and then one of the operators that fit each.

    Drawing among all mutants would mostly give arithmetic, for which there are the most operators.
    """
    from cosmic_ray.mutating import mutate_code
    from cosmic_ray.plugins import get_operator

    sources = {name: (plugin / name).read_text("utf-8") for name in engine_files(plugin)}
    places = [(name, *place) for name in sources for place in _places(sources[name]).items()]
    chance, mutants = random.Random(seed), list[Mutant]()
    for name, (line, column), choices in chance.sample(places, len(places)):
        if len(mutants) == count:
            break
        operator, occurrence = chance.choice(choices)
        source = sources[name]
        changed = mutate_code(source, get_operator(operator)(), occurrence)
        if not (changed and changed != source and _parses(changed)):
            continue
        lines = zip(source.splitlines(), changed.splitlines(), strict=False)
        before, after = next((old.strip(), new.strip()) for old, new in lines if old != new)
        mutant = Mutant(
            id=f"{Path(name).stem}:{line}:{column}:{operator.removeprefix('core/')}",
            file=name,
            edits=((source, changed),),
            line=line,
            statement=_statement_at(ast.parse(source), (line, column)),
            before=before,
            after=after,
        )
        mutants.append(mutant)
    return mutants


def _places(source: str) -> dict[_Position, list[tuple[str, int]]]:
    """Map each place to the operators that fit it, each with its count of earlier occurrences."""
    from cosmic_ray.ast import ast_nodes, get_ast
    from cosmic_ray.plugins import get_operator, operator_names

    nodes, prose = list(ast_nodes(get_ast(source))), list(_prose(ast.parse(source)))
    places = defaultdict(list)
    for name in sorted(operator_names()):
        if (kind := get_operator(name)).arguments():  # It must be told which variable to change.
            continue
        operator = kind()
        starts = (start for node in nodes for start, _ in operator.mutation_positions(node))
        for occurrence, start in enumerate(starts):
            if not any(_holds(node, start) for node in prose):
                places[start].append((name, occurrence))
    return dict(sorted(places.items()))


def _prose(tree: ast.AST) -> Iterator[ast.expr]:
    """Yield the annotations and the calls of the logger, since no answer depends on those."""
    for node in ast.walk(tree):
        yield from filter(None, (getattr(node, key, None) for key in ("annotation", "returns")))
        if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("logger."):
            yield node


def _holds(node: ast.expr | ast.stmt, position: _Position) -> bool:
    end = (node.end_lineno or 0, node.end_col_offset or 0)
    return (node.lineno, node.col_offset) <= position < end


def _statement_at(tree: ast.AST, position: _Position) -> int | None:
    holders = (node.lineno for node in statements_in_functions(tree) if _holds(node, position))
    return max(holders, default=None)


def statements_in_functions(tree: ast.AST) -> set[ast.stmt]:
    functions = (n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef))
    inside = (node for function in functions for top in function.body for node in ast.walk(top))
    return {node for node in inside if isinstance(node, ast.stmt)}


def _parses(source: str) -> bool:
    try:
        ast.parse(source)
    except SyntaxError:
        return False
    return True
