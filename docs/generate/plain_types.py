"""A griffe extension that shows the API page's types and defaults as a caller would write them.

It drops pydantic's constraints and the kit's own annotations, and writes out each alias that a
reader can neither import nor look up on the page.
"""

import ast
import re
from typing import Any

import griffe

_PACKAGE = "vllm_spyre_tests"
_CONSTRAINED = {"PositiveInt": "int", "NonNegativeInt": "int", "PositiveFloat": "float"}
_ALIASES_ON_THE_PAGE = {"Area", "Observation", "Reading"}
_EMPTY = {"dict": "{}", "list": "[]"}


class PlainTypes(griffe.Extension):
    """mkdocstrings loads this class, as `mkdocs.yml` says."""

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        public = {name for name, member in pkg.members.items() if member.is_alias}
        public |= _ALIASES_ON_THE_PAGE
        # An alias is looked up in the module that defines it, so all are read before any changes.
        changes = [
            (holder, key, _plain(getattr(holder, key), owner, public))
            for owner in _objects(pkg)
            for holder, key in _annotations_of(owner)
            if getattr(holder, key) is not None
        ]
        for holder, key, plain in changes:
            setattr(holder, key, plain)
        for attribute in (found for found in _objects(pkg) if found.is_attribute):
            if isinstance(attribute.value, griffe.ExprCall):
                attribute.value = _default_of(attribute.value)
            elif attribute.annotation is None:
                attribute.annotation = _type_of(str(attribute.value))


def _objects(parent: Any) -> list[Any]:
    members = (member for member in parent.members.values() if not member.is_alias)
    return [found for member in members for found in (member, *_objects(member))]


def _annotations_of(owner: Any) -> list[tuple[Any, str]]:
    if owner.is_function:
        return [(owner, "returns"), *((parameter, "annotation") for parameter in owner.parameters)]
    return [(owner, "annotation")] if owner.is_attribute else []


def _plain(annotation: Any, owner: Any, public: set[str]) -> Any:
    node = _Simplifier(owner.module, public).visit(ast.parse(str(annotation), mode="eval").body)
    return griffe.get_expression(node, owner.parent, parse_strings=False)


class _Simplifier(ast.NodeTransformer):
    """Rewrites one annotation, whose names are those of `module`."""

    def __init__(self, module: Any, public: set[str]) -> None:
        self._module, self._public = module, public

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        if ast.unparse(node.value) == "Annotated" and isinstance(node.slice, ast.Tuple):
            return self.visit(node.slice.elts[0])
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> Any:
        if node.id in _CONSTRAINED:
            return ast.Name(_CONSTRAINED[node.id])
        member = self._module.members.get(node.id)
        if member is None or node.id in self._public:
            return node
        if member.is_alias and not member.target_path.startswith(_PACKAGE):
            return node
        if not member.is_attribute or isinstance(member.value, griffe.ExprCall):
            return node
        meant = ast.parse(str(member.value), mode="eval").body
        return _Simplifier(member.module, self._public).visit(meant)


def _type_of(value: str) -> str | None:
    """Name the type of a flag or a number of seconds, which the source leaves to inference."""
    if value in ("True", "False"):
        return "bool"
    return "float" if re.fullmatch(r"\d+\.\d+", value) else None


def _default_of(call: griffe.ExprCall) -> Any:
    """Return the default that a call of `Field` or `field` gives. Any other call stays as it is."""
    if str(call.function).lower() != "field":
        return call
    given = {a.name: a.value for a in call.arguments if isinstance(a, griffe.ExprKeyword)}
    return given.get("default") or _EMPTY.get(str(given.get("default_factory")))
