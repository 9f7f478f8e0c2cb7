"""Run the bank, and print which test caught each fault. The exit code is 1 if it falls short."""

import argparse
import contextlib
import functools
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from faultbank.lane import Lane, Result
from faultbank.planting import Fault, bank
from vllm_spyre_tests._processes import machine

_SHARE = 0.8
_LARGEST_FINDING = 3


@functools.cache
def _lane(parent: Path) -> Lane:
    """One for each worker process. Its services end with that process."""
    return Lane(Path(tempfile.mkdtemp(dir=parent, prefix="lane-")))


def _attempt(parent: Path, minutes: float | None, fault: Fault) -> Result:
    return _lane(parent).fuzz(fault, minutes) if minutes else _lane(parent).check(fault)


def _row(result: Result, fuzzing: bool) -> str:
    cells = [result.fault.what, result.fault.mode, result.caught_by or "MISSED"]
    cells += [] if fuzzing else ["caught" if result.top5 else "missed"]
    return f"| `{result.fault.id}` | {' | '.join([*cells, result.diagnosis])} |"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m faultbank", description=__doc__)
    parser.add_argument("ids", nargs="*", help="faults from faultbank/faults.toml (default: all)")
    parser.add_argument(
        "--fuzz", type=float, metavar="MINUTES", help="use the fuzzer, not the suite"
    )
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the reports and logs here")
    options = parser.parse_args()
    every = bank()
    if unknown := [name for name in options.ids if name not in every]:
        parser.error(f"unknown fault {unknown[0]!r}. Valid: {', '.join(every)}")
    faults = [every[name] for name in options.ids or every]
    faults = [fault for fault in faults if fault.part == "decoder" or not options.fuzz]

    headings = ["Shrunk to"] if options.fuzz else ["First test to fail", "Top-5 rule"]
    print(f"| Fault | What is wrong | Mode | {' | '.join(headings)} | Diagnosis |")
    print("|---" * (len(headings) + 4) + "|", flush=True)
    results = []
    with contextlib.ExitStack() as stack:
        parent = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        parent.mkdir(parents=True, exist_ok=True)
        pool = stack.enter_context(ProcessPoolExecutor(min(machine.cores(), 4)))
        for result in pool.map(
            functools.partial(_attempt, parent.absolute(), options.fuzz), faults
        ):
            results.append(result)
            print(_row(result, bool(options.fuzz)), flush=True)

    caught = [result for result in results if result.caught_by]
    right = sum(result.diagnosis == result.fault.area for result in caught)
    unsure = sum(result.diagnosis == "cannot tell" for result in caught)
    wrong = len(caught) - right - unsure
    print(f"\ncaught {len(caught)} of {len(results)}")
    print(f"diagnosis: {right} right, {unsure} cannot tell, {wrong} wrong")
    if options.fuzz:
        largest = max((result.requests for result in caught), default=0)
        print(f"the largest finding has {largest} request(s)")
        return int(bool(wrong) or len(caught) < _SHARE * len(results) or largest > _LARGEST_FINDING)
    print(f"vLLM's top-5 rule catches {sum(result.top5 for result in results)}")
    return int(bool(wrong) or len(caught) < len(results))


if __name__ == "__main__":
    sys.exit(main())
