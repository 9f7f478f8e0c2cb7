"""`replay`: scenario files, as tests of the suite."""

import argparse
from pathlib import Path

from vllm_spyre_tests._base import files
from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._cli import check
from vllm_spyre_tests._config.files import path_from
from vllm_spyre_tests._pytest.options import OPTIONS
from vllm_spyre_tests._records.scenarios import Scenario


def run(arguments: argparse.Namespace) -> int:
    """The command line says where to run. What it leaves open, the files say."""
    paths = [path_from(name, Path.cwd()) for name in arguments.files]
    scenarios = [files.load(Scenario, path, "scenario") for path in paths]
    given = dict.fromkeys(name.replace("-", "_") for name in OPTIONS) | vars(arguments)
    # A recorded dtype goes with the recorded backend.
    for key in ("model", "mode", *(() if arguments.backend else ("backend", "dtype"))):
        given[key] = given[key] or sorted(
            {str(value) for s in scenarios if (value := getattr(s, key))}
        )
    if not given["model"]:
        raise UsageError(f"{paths[0]} names no model, and token ids need one. Give --model")
    selection = ["-k", "test_scenario", "-m", "slow or full_model or e2e"]
    given |= {
        "scenario": list(map(str, paths)),
        "watch": False,
        "cov": False,
        "rest": [*selection, *arguments.rest],
    }
    return check.run(argparse.Namespace(**given))
