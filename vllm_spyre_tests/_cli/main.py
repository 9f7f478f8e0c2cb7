"""The `vllm-spyre-tests` command. Each subcommand's module loads only when it runs."""

import argparse
import errno
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from vllm_spyre_tests._base import exits
from vllm_spyre_tests._base.errors import UsageError, suggest
from vllm_spyre_tests._base.log import escape_for_terminal, logging_to
from vllm_spyre_tests._processes.signals import interrupt_once
from vllm_spyre_tests._pytest.options import OPTIONS, minutes

_ENGINE_OPTIONS = ("model", "backend", "mode", "dtype", "config")
_RUN_OPTIONS = ("report", "base-url")
# Each command has a summary, and the names of the pytest plugin's `OPTIONS` that it takes too.
# A scenario is a list of requests with their timing, and a transcript records a run of one.
_COMMANDS = {
    "check": ("run the suite; other arguments go to pytest", tuple(OPTIONS)),
    "judge": ("judge recorded runs, with no vLLM needed", ("report",)),
    "compare": ("tell what a change did, from the reports of two runs", ()),
    "qualify": (
        "measure a model's quality and speed, and say whether it can ship",
        (*_ENGINE_OPTIONS, *_RUN_OPTIONS, "prompts", "record-only"),
    ),
    "replay": (
        "run scenario files or stored transcripts, and judge them",
        (*_ENGINE_OPTIONS, *_RUN_OPTIONS, "diagnose"),
    ),
    "fuzz": (
        "search for faults with random workloads, and shrink them",
        (*_ENGINE_OPTIONS, *_RUN_OPTIONS),
    ),
    "doctor": (
        "show what would run here, and what is wrong",
        (*_ENGINE_OPTIONS, "strength", "max-starts"),
    ),
}


class _Parser(argparse.ArgumentParser):
    """A parser that raises `UsageError`, so that bad usage exits with 4."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")


class _Version(argparse.Action):
    """The action of `--version`. It looks the version up only when asked, since that is slow."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib.metadata import version

        print(parser.prog, version(parser.prog))
        parser.exit()


def parser() -> _Parser:
    top_parser = _Parser(
        prog="vllm-spyre-tests",
        description="Check a vLLM hardware plugin against Hugging Face, token by token.",
        epilog="Exit codes: 0 passed, 1 a check failed, 2 not a whole run, 4 bad usage, "
        "5 nothing was checked.",
    )
    top_parser.add_argument("--version", action=_Version, nargs=0, help="show the kit's version")
    commands = top_parser.add_subparsers(dest="command", required=True)
    subparsers = {}
    for name, (summary, options) in _COMMANDS.items():
        subparsers[name] = commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        for option in options:
            subparsers[name].add_argument(f"--{option}", **OPTIONS[option])
    subparsers["check"].add_argument(
        "--watch", action="store_true", help="rerun when the plugin is edited"
    )
    subparsers["check"].add_argument(
        "--cov", action="store_true", help="write .coverage and coverage.xml for the plugin's lines"
    )
    judge = subparsers["judge"].add_argument
    judge("folders", nargs="+", metavar="DIR", help="what --report wrote")
    judge(
        "--model",
        action="append",
        default=[],
        metavar="[RECORDED=]M",
        help="where the recorded model's weights are on this machine",
    )
    judge("--trust-remote-code", action="store_true", help="let a recorded model run its own code")
    judge("-v", "--verbose", action="store_true", help="show a row for each engine")
    subparsers["doctor"].add_argument(
        "-v", "--verbose", action="store_true", help="list every backend, model and engine"
    )
    subparsers["compare"].add_argument("before", metavar="BEFORE", help="what --report wrote")
    subparsers["compare"].add_argument("after", metavar="AFTER", help="the same, after the change")
    subparsers["compare"].add_argument(
        "--report", metavar="DIR", help="write compare.html here (default: AFTER)"
    )
    qualify = subparsers["qualify"].add_argument
    qualify("--minutes", type=minutes, default=15.0, metavar="N", help="stop by then (default 15)")
    qualify("--server", action="store_true", help="measure vLLM's own server, over HTTP")
    subparsers["replay"].add_argument("files", nargs="+", metavar="FILE")
    subparsers["replay"].add_argument(
        "--bisect", action="store_true", help="exit as `git bisect run` expects"
    )
    fuzz = subparsers["fuzz"].add_argument
    fuzz("--minutes", type=minutes, default=3.0, metavar="N", help="how long to search (default 3)")
    fuzz("--seed", type=int, metavar="S", help="repeat an earlier search")
    fuzz("--server", action="store_true", help="keep a concurrent load on vLLM's own server")
    fuzz("--include-known", action="store_true", help="do not steer round known failures")
    fuzz("--keep-going", action="store_true", help="search on after the first finding")
    return top_parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    interrupt_once()
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may not encode a model's text
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if arguments and not arguments[0].startswith("-") and arguments[0] not in _COMMANDS:
            raise UsageError(
                f"unknown command {arguments[0]!r}. {suggest(arguments[0], _COMMANDS)}"
            )
        top_parser = parser()
        options, for_pytest = top_parser.parse_known_args(arguments)
        if for_pytest and options.command not in ("check", "replay"):
            top_parser.error(f"unrecognized arguments: {' '.join(for_pytest)}")
        options.rest = for_pytest
        with logging_to(sys.stderr):
            return int(importlib.import_module(f"{__package__}.{options.command}").run(options))
    except UsageError as error:
        print(f"ERROR: {escape_for_terminal(str(error))}", file=sys.stderr)
        return exits.BAD_USAGE
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return exits.INCOMPLETE
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        print(f"ERROR: the disk is full: {error}", file=sys.stderr)
        return exits.REPORT_NOT_WRITTEN
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return exits.INCOMPLETE
