"""Run the bank, and print which test caught each fault. The exit code is 1 if it falls short."""

import argparse
import contextlib
import functools
import json
import math
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from packaging.specifiers import SpecifierSet

from faultbank import blind
from faultbank.bench import Bench, Catch, Setting
from faultbank.planting import Fault, bank
from vllm_spyre_tests import Precision, installed_version
from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._processes import machine
from vllm_spyre_tests._records.locations import Location

_PRECISIONS: tuple[Precision, ...] = ("float32", "dlfloat16", "bfloat16")
_FUZZED_SHARE, _BFLOAT16_SHARE = 0.8, 0.9
_LARGEST_FINDING = 3


@functools.cache
def _bench(parent: Path) -> Bench:
    """One for each worker process. Its services end with that process."""
    return Bench(Path(tempfile.mkdtemp(dir=parent, prefix="bench-")))


def _attempt(parent: Path, setting: Setting, minutes: float | None, fault: Fault) -> Catch:
    bench = _bench(parent)
    bench.use(setting)
    return bench.fuzz(fault, minutes) if minutes else bench.check(fault)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m faultbank", description=__doc__)
    add = parser.add_argument
    add("ids", nargs="*", help="faults from faultbank/*.toml, or drawn mutants (default: all)")
    add(
        "--precision",
        choices=[*_PRECISIONS, "all"],
        default="float32",
        help="what the plugin rounds to",
    )
    add(
        "--no-replay", action="store_true", help="take SEEDED_REPLAY away, and plant sampler faults"
    )
    add("--model", help="in place of tiny-llama")
    add("--fuzz", type=float, metavar="MINUTES", help="use the fuzzer, not the suite")
    add("--default-tier", action="store_true", help="only the tests that are not `slow`")
    add(
        "--catchers",
        type=int,
        default=1,
        metavar="N",
        help="go on until so many tests have caught a fault; 0 finds them all",
    )
    add("--catch-only", action="store_true", help="save time by not locating the faults")
    add("--blind", type=int, metavar="N", help="plant so many random mutants, and not the bank")
    add("--seed", type=int, default=0, metavar="S", help="the seed that draws them")
    add(
        "--seconds",
        type=float,
        default=math.inf,
        help="give a mutant tests for at most so long, which can only lower the score",
    )
    add(
        "--tests",
        action="append",
        default=[],
        metavar="WORD",
        help="give a mutant only the tests with such a word in their id, which can only lower it too",
    )
    add("--keep", type=Path, metavar="DIR", help="keep the reports, logs and catchers.json here")
    return parser


def _applies(fault: Fault, setting: Setting, fuzzing: bool) -> bool:
    if fault.plugin != setting.plugin or (not setting.replay and fault.area != "sampler"):
        return False
    if not SpecifierSet(fault.versions).contains(installed_version(fault.plugin) or "0"):
        return False
    if fault.is_of_starts and setting.model:
        return False
    if setting.default_tier and fault.part in ("ray", "data_parallel", "kv_transfer"):
        return False
    # Rounding has no bearing on these, and an FP8 model has its own.
    if (
        fault.blinds or fault.stops_the_start or fault.model == "tiny-fp8"
    ) and setting.precision != "float32":
        return False
    if fault.backend != "eager" or fault.is_of_starts or fault.is_of_deployments:
        return setting.precision == "float32" and not fuzzing
    return (fault.part == "decoder" and not fault.is_of_an_architecture) or not fuzzing


def _is_enough(results: list[Catch], setting: Setting, fuzzing: bool) -> bool:
    """Print the totals, and say whether they meet the bar."""
    caught = [result for result in results if result.caught_by]
    right = sum(result.diagnosis == result.fault.area for result in caught)
    unsure = sum(result.diagnosis == "cannot tell" for result in caught)
    wrong = len(caught) - right - unsure
    print(f"\ncaught {len(caught)} of {len(results)}")
    if setting.catch_only:
        return bool(results) and len(caught) == len(results)
    print(f"diagnosis: {right} right, {unsure} cannot tell, {wrong} wrong")
    inside = [result for result in caught if result.fault.location and not fuzzing]
    named = [result.fault.is_at(result.location) for result in inside if result.location]
    print(f"located: {sum(named)} of {len(inside)} rightly, {named.count(False)} wrongly")
    if setting.catchers != 1:
        lone = [result.fault.id for result in caught if len(result.seconds) == 1]
        print(f"caught by only one test: {', '.join(lone) or 'none'}")
    missed = [result.fault for result in results if not result.caught_by]
    if fuzzing:
        largest = max((result.requests for result in caught), default=0)
        print(f"the largest finding has {largest} request(s)")
        shrunk = all(r.requests <= max(_LARGEST_FINDING, r.fault.fewest_requests) for r in caught)
        enough = len(caught) >= _FUZZED_SHARE * len(results) and shrunk
    elif setting.precision == "bfloat16":
        others = sum(result.fault.area != "sampler" for result in results)
        enough = all(fault.area != "sampler" for fault in missed)
        enough = enough and others - len(missed) >= _BFLOAT16_SHARE * others
    else:
        enough = all(setting.precision in fault.under_the_rounding_of for fault in missed)
    if setting == Setting("vllm-spyre") and not fuzzing:
        print(f"vLLM's top-5 rule catches {sum(result.top5 for result in results)}")
    located = all(named) and (setting.precision != "float32" or len(named) == len(inside))
    return enough and bool(results) and located and not wrong


def main() -> int:
    parser = _parser()
    options, every = parser.parse_args(), bank()
    for name in options.ids if options.blind is None else ():
        if name not in every:
            parser.error(f"unknown fault {name!r}. Valid: {', '.join(every)}")
    plugin = registry.defaults()[0].plugin
    if options.blind is not None and (options.blind < 1 or plugin == "vllm"):
        parser.error("--blind takes a positive number, and a stack that has a plugin")
    if options.precision != "float32" and (options.fuzz or plugin != "vllm-spyre"):
        parser.error("--precision goes with the suite on vllm-spyre")

    if options.default_tier and options.model:
        parser.error("a model that is named gets every test, so --default-tier takes no --model")

    fuzzing, enough = bool(options.fuzz), True
    catchers: dict[str, dict[str, Mapping[str, float]]] = {}
    with contextlib.ExitStack() as stack:
        parent = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        parent.mkdir(parents=True, exist_ok=True)
        pool = stack.enter_context(ProcessPoolExecutor(min(machine.cores(), 4)))
        if options.blind:
            sample = blind.Sample(plugin, options.blind, options.seed, options.ids, options.tests)
            return int(not blind.measure(sample, options.seconds, parent.absolute(), pool))
        for precision in _PRECISIONS if options.precision == "all" else [options.precision]:
            setting = Setting(
                plugin,
                precision,
                replay=not options.no_replay,
                model=options.model,
                default_tier=options.default_tier,
                catchers=options.catchers,
                catch_only=options.catch_only,
            )
            faults = [
                every[n] for n in options.ids or every if _applies(every[n], setting, fuzzing)
            ]
            catch = "Shrunk to" if fuzzing else "Caught by"
            print(f"\n| Fault, in {precision} | {catch} | Checks | Diagnosis | Location | Noise |")
            print("|---|---|---|---|---|---|", flush=True)
            results = []
            for result in pool.map(
                functools.partial(_attempt, parent.absolute(), setting, options.fuzz), faults
            ):
                results.append(result)
                cells = [result.caught_by or "MISSED", ", ".join(result.checks), result.diagnosis]
                cells.append(str(Location(**result.location)) if result.location else "")
                cells.append(f"{result.noise_ratio:.1f}" if result.noise_ratio else "")
                catchers.setdefault(precision, {})[result.fault.id] = result.seconds
                (parent / "catchers.json").write_text(json.dumps(catchers, indent=1))
                print(f"| `{result.fault.id}` | {' | '.join(cells)} |", flush=True)
            enough = _is_enough(results, setting, fuzzing) and enough
    return int(not enough)


if __name__ == "__main__":
    sys.exit(main())
