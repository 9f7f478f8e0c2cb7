"""What `check` and plain pytest share. Under pytest each option's name starts with `--vllm-`."""

import math
from pathlib import Path
from typing import Any

SUITE = Path(__file__).parent.with_name("suite")

PLAN_PREFIX = "plan: "
"""Starts each line of the plan in the output of `check --collect-only`."""

_MANY: dict[str, Any] = {"action": "append", "default": []}


def minutes(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


minutes.__name__ = "positive number"  # what argparse calls the type in an error

OPTIONS: dict[str, dict[str, Any]] = {
    "model": {**_MANY, "metavar": "M", "help": "a Hub id, a folder, tiny-llama or tiny-granite"},
    "backend": {
        **_MANY,
        "metavar": "B",
        "help": "eager, inductor, rehearsal, sendnn, native or an added one",
    },
    "mode": {**_MANY, "metavar": "M", "help": "static, continuous, chunked or prefix"},
    "dtype": {**_MANY, "metavar": "D", "help": "float32, bfloat16 or float16"},
    "config": {"metavar": "FILE", "help": "use this in place of the nearest vllm-spyre-tests.toml"},
    "report": {"metavar": "DIR", "help": "write report.json, report.html and transcripts here"},
    "prompts": {
        "metavar": "FILE",
        "help": "also check these prompts (lines, CSV, TSV or JSON; - for a pipe)",
    },
    "scenario": {**_MANY, "metavar": "FILE", "help": "also run this scenario file"},
    "base-url": {"metavar": "URL", "help": "judge a running server; its key is VLLM_API_KEY"},
    "record-only": {
        "action": "store_true",
        "help": "store transcripts for `judge`, and judge none",
    },
    "diagnose": {"action": "store_true", "help": "rerun each failure to see what it depends on"},
    "budget": {
        "type": minutes,
        "metavar": "MINUTES",
        "help": "run the most valuable tests first, and start none after this time",
    },
    "resume": {"action": "store_true", "help": "go on with the run in the report folder"},
}
