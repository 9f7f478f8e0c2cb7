"""Counts the crashes, hangs and failed starts whose message shows the plugin's file and line.

Random mutants of the stack's plugin get a few tests on `tiny-llama`, every third over HTTP. The
first 20 that break the engine down are counted.
"""

import argparse
import contextlib
import json
import re
import resource
import tempfile
from pathlib import Path

from faultbank import mutants
from faultbank.blind import MAX_BYTES
from faultbank.planting import Patch, planted
from faultbank.scratch import Scratch, without_triage
from vllm_spyre_tests._backends.spyre import spyre_plugin
from vllm_spyre_tests._cli.check import run_pytest
from vllm_spyre_tests._records.findings import CRASHES

_WANTED, _FIRST_LINES = 20, 5
_OFFLINE = ["-m", "not server and not multi", "-k", "natural_prompts or churn"]
_OVER_HTTP = ["-m", "server and not multi", "-k", "completions"]


def _breakdown(scratch: Scratch, mutant: Patch, tests: list[str], report: Path) -> str | None:
    """Return the message of the first failure, if the engine broke down."""
    arguments = ["-x", "--vllm-model=tiny-llama", "--vllm-backend=eager", f"--vllm-report={report}"]
    arguments.append(f"--vllm-config={report.with_name('settings.toml')}")

    def run() -> int:
        with without_triage():
            return run_pytest([*arguments, *tests], scratch.services)

    with planted(mutant, scratch.plugin):
        scratch.run(run, mutant, ["eager"], Path(f"{report}.log"))
    cases = json.loads((report / "report.json").read_text())["cases"]
    failed = (case for case in cases if case["outcome"] == "failed")
    return next((case["message"] for case in failed if {*case["findings"]} & {*CRASHES}), None)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.causes", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    seed, located = parser.parse_args().seed, list[bool]()
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Scratch(folder := Path(temporary))
        scratch.copy(spyre_plugin() or "vllm")
        (folder / "settings.toml").write_text("timeouts.start = 90")
        place = re.compile(rf"\b{scratch.plugin.name}/\S+\.py:\d+")
        with contextlib.closing(scratch.services):
            for number, mutant in enumerate(mutants.draw(scratch.plugin, 10 * _WANTED, seed)):
                tests = _OVER_HTTP if number % 3 == 2 else _OFFLINE
                if message := _breakdown(scratch, mutant, tests, folder / str(number)):
                    first = "\n".join(message.splitlines()[:_FIRST_LINES])
                    located.append(bool(place.search(first)))
                    print(f"\n{mutant.id}: {'shown' if located[-1] else 'NOT SHOWN'}\n{first}")
                if len(located) == _WANTED:
                    break
    print(f"\n{sum(located)} of {len(located)} show the plugin's file and line")


if __name__ == "__main__":
    main()
