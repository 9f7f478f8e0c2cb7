"""The kit's own tests reach each package only through the names that its `__init__.py` lists."""

import ast
import importlib

from tests.kit import ROOT


def imports_in_the_tests():
    for path in sorted((ROOT / "tests").glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("vllm_spyre_tests._"):
                yield from ((path.name, node.module, alias.name) for alias in node.names)


def test_the_tests_import_only_what_a_package_lists():
    imports = list(imports_in_the_tests())
    assert imports
    assert [found for found in imports if found[1].count(".") > 1] == []
    listed = {module: importlib.import_module(module).__all__ for _, module, _ in imports}
    assert [(file, name) for file, module, name in imports if name not in listed[module]] == []
