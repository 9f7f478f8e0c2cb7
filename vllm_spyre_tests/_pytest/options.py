"""The options that the command `check` shares with pytest, where each starts with `--vllm-`."""

import ast
import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SUITE = Path(__file__).parent.with_name("suite")

PLAN_PREFIX = "plan: "
"""This starts each line in which `check --collect-only` lists the engines that it would start."""

_REPEATABLE: dict[str, Any] = {"action": "append", "default": []}


def minutes(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def strength(text: str) -> int:
    """Above 3, the array itself would take hours to compute."""
    if int(text) not in (1, 2, 3):
        raise ValueError(text)
    return int(text)


# argparse calls the types by these names in an error.
minutes.__name__, count.__name__ = "positive number", "positive whole number"
strength.__name__ = "strength (1, 2 or 3)"

# The backend `rehearsal` runs a device's code on CPU, and `native` uses the platform that vLLM
# picks. A scenario is a list of requests with their timing, and a transcript records a run of one.
# An entry is a model in the configuration file, and a card is an accelerator.
OPTIONS: dict[str, dict[str, Any]] = {
    "model": {
        **_REPEATABLE,
        "metavar": "M",
        "help": "a Hub id, a folder, a built-in model or the name of an entry",
    },
    "backend": {
        **_REPEATABLE,
        "metavar": "B",
        "help": "eager, inductor, rehearsal, sendnn, native or an added one",
    },
    "mode": {**_REPEATABLE, "metavar": "M", "help": "static, continuous, chunked or prefix"},
    "dtype": {**_REPEATABLE, "metavar": "D", "help": "float32, bfloat16 or float16"},
    "strength": {
        "type": strength,
        "metavar": "N",
        "help": "make every combination of so many factors meet in some engine (default 2)",
    },
    "max-starts": {
        "type": count,
        "metavar": "N",
        "help": "the budget of starts for the main engines and the covering array",
    },
    "explain": {
        "metavar": "WORDS",
        "help": "run nothing, and say why each test whose id has these words runs or does not",
    },
    "config": {"metavar": "FILE", "help": "use this in place of the nearest vllm-spyre-tests.toml"},
    "report": {"metavar": "DIR", "help": "write report.json, report.html and transcripts here"},
    "prompts": {
        "metavar": "FILE",
        "help": "also check these prompts (lines, CSV, TSV or JSON; - for a pipe)",
    },
    "scenario": {
        **_REPEATABLE,
        "metavar": "FILE",
        "help": "run this scenario file, in place of the configured ones",
    },
    "base-url": {"metavar": "URL", "help": "judge a running server; its key is VLLM_API_KEY"},
    "record-only": {
        "action": "store_true",
        "help": "store transcripts for `judge`, and judge none",
    },
    "diagnose": {"action": "store_true", "help": "locate and shrink every failure, also on a card"},
    "budget": {
        "type": minutes,
        "metavar": "MINUTES",
        "help": "run the most valuable tests first, and start none after this time",
    },
    "resume": {"action": "store_true", "help": "go on with the run in the report folder"},
}


def markers_named_in(expression: str) -> set[str]:
    """Return the markers that an expression of `-m` names, other than under a `not`."""

    def names(node: ast.AST) -> Iterator[str]:
        if isinstance(node, ast.Name):
            yield node.id
        for part in node.values if isinstance(node, ast.BoolOp) else ():
            yield from names(part)

    with contextlib.suppress(SyntaxError):  # pytest has its own message
        return set(names(ast.parse(f"({expression})", mode="eval").body))
    return set()
