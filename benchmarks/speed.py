"""Measure speed and memory, and print a table. Run it on an otherwise idle machine.

The bare script, `benchmarks/bare.py`, imports vLLM and generates what `basic` does. The faults are
every third of the bank at commit 2e86f1b, each planted once. The peer is `test_output` from the
source distribution of vllm-spyre 1.10.0, on SmolLM2: four modes of four prompts by 20 tokens. The
kit's side is `-m basic` on that model, with the peer's one warm-up shape. Large shapes are 32
slots, 4,096 tokens and chunks of 1,024, for `tiny-llama` in prefix mode. An edit plants a fault or
takes it out, and is timed until the right verdict. A run's memory is the sum of its processes'
proportional set sizes, and the reference's is its largest resident size.
"""

import argparse
import functools
import itertools
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from unittest import mock

from benchmarks import peer, release
from benchmarks.measure import KIT, Measurement, measure
from faultbank.planting import bank, copy_plugin, planted
from vllm_spyre_tests import EngineSetup, Mode
from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._models import locate
from vllm_spyre_tests._processes import machine
from vllm_spyre_tests._session.services import service_environment
from vllm_spyre_tests._vllm import rendezvous
from vllm_spyre_tests.suite._inputs import NATURAL

_QUICK = (*KIT, "check", "--model", "tiny-llama", "--mode", "continuous", "-m", "basic")
_LARGE = "hardware.cpu.shapes = { slots = 32, context = 4096, chunk = 1024 }"
_PEERS_SHAPES = "hardware.cpu.shapes = { warmup = [[64, 20, 4]] }"
_PATIENCE = 3
"""A first failure is waited for so many times as long as the bare script takes."""
_OF_A_DEFAULT_RUN = ("vllm-spyre", "eager")
Row = tuple[str, str]
median = statistics.median


def _ratio(tops: list[float], bottoms: list[float]) -> float:
    return median(top / bottom for top, bottom in zip(tops, bottoms, strict=True))


def _against(tops: list[float], bottoms: list[float]) -> str:
    return (
        f"{_ratio(tops, bottoms):.2f} times ({median(tops):.0f} s against {median(bottoms):.0f} s)"
    )


def _paired(
    arguments: Sequence[str], ours: Path, theirs: Path, pairs: int
) -> tuple[list[Measurement], list[Measurement]]:
    """Each side runs in its own folder. The first pair may have to fill their caches."""
    now, then, released = [], [], release.python()
    for _ in range(pairs):
        now.append(measure([sys.executable, *arguments], ours, memory_every=5))
        then.append(measure([*released, *arguments], theirs, release.variables(), memory_every=5))
    return now, then


def _seconds(runs: list[Measurement]) -> list[float]:
    return [run.seconds for run in runs]


def default_run(folder: Path, pairs: int) -> Iterator[Row]:
    now, then = _paired([*KIT[1:], "check"], folder, folder, pairs)
    yield f"The default `check`, against {release.COMMIT}", _against(_seconds(now), _seconds(then))
    peaks = (median(run.peak_bytes for run in runs) / 1e9 for runs in (now, then))
    yield "Its peak memory", "{:.1f} GB against {:.1f} GB".format(*peaks)


def own_tests(folder: Path, pairs: int) -> Iterator[Row]:
    now, then = _paired(["-m", "pytest"], release.ROOT, release.checkout(), pairs)
    yield f"`uv run pytest`, against {release.COMMIT}", _against(_seconds(now), _seconds(then))


@functools.cache
def _on_loopback() -> dict[str, str]:
    """With these variables, an engine that the kit did not start meets its workers in this process."""
    before = os.environ.copy()
    with mock.patch.dict(os.environ):
        rendezvous.host()
        return dict(os.environ.items() - before.items())


def against_peer(folder: Path, pairs: int) -> Iterator[Row]:
    """Both sides keep their cache of Hugging Face's answers, which the first pair may have to fill."""
    source = peer.fetch()
    locate.fetch(peer.MODEL, None, None)
    contained = service_environment(machine.cores())
    del contained["OMP_NUM_THREADS"]
    env = contained | _on_loopback() | {"VLLM_SPYRE_TEST_MODEL_LIST": peer.MODEL}
    same = (*KIT, "check", "--model", peer.MODEL, "-m", "basic and not server and not multi")
    (folder / "vllm-spyre-tests.toml").write_text(_PEERS_SHAPES)
    theirs, ours = [], []
    for _ in range(pairs):
        theirs.append(measure(peer.COMMAND, source, env).seconds)
        ours.append(measure(same, folder).seconds)
    yield "The peer, against the same work in the kit", _against(theirs, ours)


def large_shapes(folder: Path, pairs: int) -> Iterator[Row]:
    (folder / "large.toml").write_text(_LARGE)
    suite = [*KIT, "check", "--model=tiny-llama", "--mode=prefix", "-m", "not server and not multi"]
    large, usual = [], []
    for _ in range(pairs):
        large.append(measure([*suite, "--config", "large.toml"], folder).seconds)
        usual.append(measure(suite, folder).seconds)
    yield "The offline suite at large shapes, against the default ones", _against(large, usual)


def long_reference(folder: Path, pairs: int) -> Iterator[Row]:
    runs: dict[int, list[dict[str, float]]] = {32_768: [], 3_276: []}
    for _, length in itertools.product(range(pairs), runs):
        script = Path(__file__).with_name("reference.py")
        run = measure([sys.executable, "-P", script, str(length)], folder)
        runs[length].append(json.loads(run.last_line))
    long, short = (
        "{:.2f} GB, {:.0f} MB of it for the pass, in {:.1f} s".format(
            median(run["peak"] for run in of_length) / 1e9,
            median(run["peak"] - run["loaded"] for run in of_length) / 1e6,
            median(run["seconds"] for run in of_length),
        )
        for of_length in runs.values()
    )
    yield "The reference on 32,768 tokens, against 3,276", f"{long}; against {short}"


def _bare_script(folder: Path) -> float:
    eager = registry.load("eager")
    setup = EngineSetup(mode=Mode.CONTINUOUS, shapes=eager.shapes, dtype="float32")
    env = {**service_environment(machine.cores()), **eager.environment(setup), **_on_loopback()}
    env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    model = str(locate.on_disk("tiny-llama", None, None))
    script = (sys.executable, str(Path(__file__).with_name("bare.py")), model, *NATURAL)
    return measure(script, folder, env).seconds


def against_bare(folder: Path, pairs: int) -> Iterator[Row]:
    measure(_QUICK, folder)  # a rerun is what is measured
    bare, ours = [], []
    for _ in range(pairs):
        bare.append(_bare_script(folder))
        ours.append(measure(_QUICK, folder).seconds)
    yield "`basic` on `tiny-llama` in one mode, against a bare script", _against(ours, bare)


def first_failure(folder: Path, pairs: int) -> Iterator[Row]:
    """Every third fault that the release's default run could reach, once each."""
    files = sorted((release.checkout() / "faultbank").glob("*faults.toml"))
    ids = [fault["id"] for path in files for fault in tomllib.loads(path.read_text())["faults"]]
    every = bank()
    faults = [every[n] for n in ids if (every[n].plugin, every[n].backend) == _OF_A_DEFAULT_RUN]
    plugin, times = copy_plugin(folder / "faulty"), []
    bare = median(_bare_script(folder) for _ in range(pairs))
    for fault in faults[::3]:
        with planted(fault, plugin):
            times.append(_until_a_failure(folder, plugin, _PATIENCE * bare))
        print(f"{times[-1]:7.1f} s  {fault.id}", file=sys.stderr)
    soon = sum(seconds <= _PATIENCE * bare for seconds in times)
    yield (
        f"Faults that fail the default `check` within {_PATIENCE} times a bare script",
        f"{soon} of {len(times)}. The median is {_against([median(times)], [bare])}",
    )


def _until_a_failure(folder: Path, plugin: Path, patience: float) -> float:
    env = os.environ | {"PYTHONPATH": str(plugin.parent), "PYTHONUNBUFFERED": "1"}
    command = ["timeout", "--foreground", str(patience), *KIT, "check", "-vv"]  # it starts from -q
    began = time.monotonic()
    with subprocess.Popen(
        command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        assert process.stdout
        failed = any("FAILED" in line for line in process.stdout)
        seconds = time.monotonic() - began
        process.terminate()
        process.stdout.read()
    return seconds if failed else math.inf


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
    yield "The verdict on an edit, with `--watch`", f"{median(times):.1f} s"


def start_up(folder: Path, pairs: int) -> Iterator[Row]:
    commands = (["--help"], ["doctor"], ["check", "--collect-only"])
    times = [median(measure([*KIT, *c], folder).seconds for _ in range(pairs)) for c in commands]
    measured = ", ".join(f"{seconds:.1f} s" for seconds in times)
    yield "`--help`, `doctor`, collecting the suite", measured


_PARTS: dict[str, Callable[[Path, int], Iterator[Row]]] = {
    "default": default_run,
    "pytest": own_tests,
    "peer": against_peer,
    "bare": against_bare,
    "failure": first_failure,
    "edit": after_an_edit,
    "shapes": large_shapes,
    "reference": long_reference,
    "start": start_up,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(_PARTS)} (default: all)")
    parser.add_argument("--pairs", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.parts) - _PARTS.keys():
        parser.error(f"unknown part {unknown.pop()!r}")
    print("| Work | Measured |\n|---|---|", flush=True)
    for name in options.parts or _PARTS:
        with tempfile.TemporaryDirectory() as folder:
            for work, measured in _PARTS[name](Path(folder), options.pairs):
                print(f"| {work} | {measured} |", flush=True)


if __name__ == "__main__":
    main()
