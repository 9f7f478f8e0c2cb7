"""This module runs the type checker `ty` on a plugin, and keeps the errors that concern vLLM.

`ty` does not say which library an error is about. So it runs a second time with all of vLLM taken
as `Any`, and the errors that go away are the ones that concern vLLM.
"""

import ast
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlparse

from vllm_spyre_tests._interface.sources import Plugin, Source, vllm_folder

MISSING_ATTRIBUTE, MISSING_ARGUMENT = "missing-attribute", "missing-argument"
_WRONG_LINES = {
    MISSING_ATTRIBUTE: "Request.no_such_attribute",
    MISSING_ARGUMENT: "Request.is_finished()",
    "unknown-argument": "Request.is_finished(request, no_such_argument=1)",
    "too-many-positional-arguments": "Request.is_finished(request, 1)",
    "parameter-already-assigned": "Request.is_finished(request, self=request)",
}
"""These are the rules of `ty` that the kit reads, each with a line that breaks it."""
_SELF_TEST = Source(
    "_self_test",
    Path("_self_test.py"),
    b"from vllm.v1.request import Request\ndef wrong(request: Request):\n "
    + "\n ".join(_WRONG_LINES.values()).encode(),
)
"""`ty` must find every error in this module. Otherwise its silence on the plugin means nothing."""
_IGNORE_COMMENT = re.compile(rb"\b((?:ty|type):\s*)ignore")
_TIMEOUT_SECONDS = 120


class Unusable(Exception):
    """`ty` did not run, or its output cannot be relied on."""


@dataclass(frozen=True)
class Error:
    """This is one error of `ty`, with the innermost expression that it points at."""

    rule: str
    source: Source
    node: ast.expr | ast.keyword
    message: str


def errors_about_vllm(plugin: Plugin) -> list[Error]:
    with tempfile.TemporaryDirectory(prefix="vllm-tests-ty-") as temporary:
        project = Path(temporary).resolve()
        (project / "vllm").symlink_to(vllm_folder())  # ty reads the vLLM that Python imported
        copies = {project / s.file: s for s in (*plugin.sources.values(), _SELF_TEST)}
        for path, source in copies.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            # Disable `type: ignore` comments with a word of the same length, so no column moves.
            path.write_bytes(_IGNORE_COMMENT.sub(rb"\1unused", source.text))
        every = _check(project, copies, taken_as_any=[])
        without_vllm = set(_check(project, copies, taken_as_any=["vllm.**"]))
    errors = [error for error in every if error not in without_vllm]
    if missed := _WRONG_LINES.keys() - {e.rule for e in errors if e.source is _SELF_TEST}:
        raise Unusable(f"it did not report {', '.join(sorted(missed))} in the kit's own wrong code")
    return [error for error in errors if error.source is not _SELF_TEST]


def _check(project: Path, copies: dict[Path, Source], taken_as_any: list[str]) -> list[Error]:
    """Run `ty` with its own `ty.toml` and an empty environment, so no user's setting applies."""
    (project / "ty.toml").write_text(f"analysis.replace-imports-with-any = {taken_as_any}")
    options = ["--config-file=ty.toml", f"--python={sys.prefix}", "--output-format=sarif"]
    options += ["--exit-zero", "--ignore=all", *(f"--error={rule}" for rule in _WRONG_LINES)]
    try:
        from ty import find_ty_bin

        command = [find_ty_bin(), "check", *options, *map(str, copies)]
        ran = subprocess.run(
            command, cwd=project, env={}, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise Unusable(f"it did not finish in {_TIMEOUT_SECONDS} s") from None
    except (ImportError, OSError) as error:
        raise Unusable(f"it did not start: {error}") from None
    if ran.returncode:
        raise Unusable(f"it exited with {ran.returncode}: {ran.stderr.strip()[-300:]}")
    try:
        return _read_sarif(ran.stdout, copies)
    except (ValueError, LookupError, TypeError) as error:
        raise Unusable(f"its output is not what the kit expects: {error!r}") from None


def _read_sarif(output: str, copies: dict[Path, Source]) -> list[Error]:
    errors = []
    for result in json.loads(output)["runs"][0]["results"]:
        if result["ruleId"] in _WRONG_LINES:
            location = result["locations"][0]["physicalLocation"]
            source = copies[Path(unquote(urlparse(location["artifactLocation"]["uri"]).path))]
            if node := _expression_at(source, location["region"]):
                errors.append(Error(result["ruleId"], source, node, result["message"]["text"]))
    return errors


def _expression_at(source: Source, region: dict[str, int]) -> ast.expr | ast.keyword | None:
    """Return the innermost expression around a region. A decorator's implicit call has none."""
    lines = source.text.decode(errors="replace").split("\n")

    def position(line: int, column: int) -> tuple[int, int]:
        """SARIF counts characters from 1, and `ast` counts bytes from 0."""
        return line, len(lines[line - 1][: column - 1].encode())

    start = position(region["startLine"], region["startColumn"])
    end = position(region["endLine"], region["endColumn"])
    for node in reversed(source.nodes):  # a node comes after those that contain it
        if (
            isinstance(node, ast.expr | ast.keyword)
            and (node.lineno, node.col_offset) <= start
            and end <= (node.end_lineno, node.end_col_offset)
        ):
            return node
    return None
