"""Measure the speed targets, and print them as a table. Run it on an otherwise idle machine."""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import peer
from benchmarks.measure import KIT, measure
from faultbank.planting import bank, copy_plugin, planted
from vllm_spyre_tests import EngineSetup, Mode
from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._engines import environment, vllm_api
from vllm_spyre_tests._models import locate
from vllm_spyre_tests._processes import machine
from vllm_spyre_tests.suite._inputs import NATURAL

_QUICK = (*KIT, "check", "--model", "tiny-llama", "--mode", "continuous", "-m", "basic")
Row = tuple[str, str, str, bool]
median = statistics.median


def _ratio(tops: list[float], bottoms: list[float]) -> float:
    return median(top / bottom for top, bottom in zip(tops, bottoms, strict=True))


def against_peer(folder: Path, pairs: int) -> Iterator[Row]:
    """Both sides keep their cache of Hugging Face's answers, which the first pair may have to fill."""
    source = peer.fetch()
    locate.fetch(peer.MODEL, None, None, print)
    contained = environment.for_services(machine.cores())
    del contained["OMP_NUM_THREADS"]
    env = contained | {"VLLM_SPYRE_TEST_MODEL_LIST": peer.MODEL}
    same = (*KIT, "check", "--model", peer.MODEL, "-m", "basic and not server and not multi")
    whole = (*KIT, "check", "--model", "tiny-llama", "-m", "not server and not multi")
    theirs, ours, suite = [], [], []
    for _ in range(pairs):
        theirs.append(measure(peer.COMMAND, source, env).seconds)
        ours.append(measure(same, folder).seconds)
        suite.append(measure(whole, folder).seconds)
    speed, share = _ratio(theirs, ours), _ratio(suite, theirs)
    times = f"{median(ours):.0f} s against {median(theirs):.0f} s"
    yield "The same work as the peer", "2.5x as fast", f"{speed:.2f}x ({times})", speed >= 2.5
    measured = f"{share:.2f} of its time ({median(suite):.0f} s)"
    yield "The offline suite on `tiny-llama`, four modes", "Less than the peer", measured, share < 1


def against_bare(folder: Path, pairs: int) -> Iterator[Row]:
    eager = registry.load("eager")
    setup = EngineSetup(mode=Mode.CONTINUOUS, shapes=eager.shapes, dtype="float32")
    env = {**environment.for_services(machine.cores()), **eager.environment(setup)}
    env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    model = str(locate.on_disk("tiny-llama", None, None))
    script = (sys.executable, str(Path(__file__).with_name("bare.py")), model, *NATURAL)
    measure(_QUICK, folder)  # a rerun is what is measured
    bare, ours = [], []
    for _ in range(pairs):
        bare.append(measure(script, folder, env).seconds)
        ours.append(measure(_QUICK, folder).seconds)
    ratio = _ratio(ours, bare)
    measured = f"{ratio:.2f}x ({median(ours):.1f} s against {median(bare):.1f} s)"
    yield "`basic` on `tiny-llama`, one mode", "Within 1.3x a bare script", measured, ratio <= 1.3


def after_an_edit(folder: Path, pairs: int) -> Iterator[Row]:
    """Each edit plants a fault or takes it out, and the time runs until the right verdict."""
    plugin = copy_plugin(folder / "plugin")
    env = os.environ | {"PYTHONPATH": str(plugin.parent)}
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen([*_QUICK, "--watch"], cwd=folder, env=env, **options)  # type: ignore[call-overload]

    def until(code: int) -> float:
        began = time.monotonic()
        line = next(line for line in process.stderr if "exit code" in line)
        assert f"exit code {code}" in line, line
        return time.monotonic() - began

    try:
        until(0)
        times = []
        for _ in range(pairs):
            with planted(bank()["decode-position"], plugin):
                times.append(until(1))
            times.append(until(0))
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait()
    yield (
        "The same after an edit, with `--watch`",
        "Under 10 s",
        f"{median(times):.1f} s",
        median(times) < 10,
    )


def start_up(folder: Path, pairs: int) -> Iterator[Row]:
    commands = (["--help"], ["doctor"], ["check", "--collect-only"])
    times = [median(measure([*KIT, *c], folder).seconds for _ in range(pairs)) for c in commands]
    measured = ", ".join(f"{seconds:.1f} s" for seconds in times)
    yield "`--help`, `doctor`, collecting the suite", "Under 2 s each", measured, max(times) < 2


def default_run(folder: Path, _: int) -> Iterator[Row]:
    result = measure([*KIT, "check"], folder, memory_every=2)
    peak = result.peak_bytes / 1e9
    yield "Peak memory of the default run", "Under 6 GB", f"{peak:.1f} GB", peak < 6
    yield (
        "Time of the default run",
        "Under 10 min",
        f"{result.seconds / 60:.1f} min",
        result.seconds < 600,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help="peer, bare, edit, start or default (default: all)"
    )
    parser.add_argument("--pairs", type=int, default=3)

    options = parser.parse_args()
    parts: dict[str, Callable[[Path, int], Iterator[Row]]] = {
        "peer": against_peer,
        "bare": against_bare,
        "edit": after_an_edit,
        "start": start_up,
        "default": default_run,
    }
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"unknown part {unknown.pop()!r}")
    vllm_api.host_rendezvous()  # for the engines of the peer and the bare script
    print("| Work | Target | Measured | Met |\n|---|---|---|---|", flush=True)
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            for *cells, met in parts[name](Path(folder), options.pairs):
                print(f"| {' | '.join(cells)} | {'yes' if met else 'NO'} |", flush=True)


if __name__ == "__main__":
    main()
