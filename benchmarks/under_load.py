"""Whether the tests that depend on timing raise a false alarm on a busy machine.

It runs them again and again in the installed stack, beside processes that keep the cores busy.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._cli.check import run_pytest
from vllm_spyre_tests._cli.watch import in_a_fork
from vllm_spyre_tests._processes import machine
from vllm_spyre_tests._session.services import Services

_TESTS = (
    *(
        "clean_shutdown",
        "late_work",
        "memory_levels_off",
        "control_call_over_http",
        "reset_over_http",
    ),
    *(
        "hangs_up",
        "disconnects",
        "concurrent_clients",
        "metrics_count",
        "structured_output_over_http",
    ),
    *("abort_while_an_image", "images_and_text_in_one_batch"),
)
"""They measure time or memory, wait for another process, or race a client against a server."""


def _run(services: Services, report: Path) -> list[dict[str, str]]:
    backend = registry.defaults()[0]
    arguments = [
        "--vllm-model=tiny-llama,tiny-mistral3",
        f"--vllm-mode={backend.modes[-1]}",
        f"--vllm-dtype={backend.dtypes[0]}",
        f"--vllm-report={report}",
        *("-m", "(slow or not slow) and not ray"),
        *("-k", f"({' or '.join(_TESTS)}) and (tiny-llama or an_image or images_and_text)"),
    ]
    services.launcher(backend)
    services.reference().close()

    def quietly() -> int:
        with Path(f"{report}.log").open("w") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        return run_pytest(arguments, services)

    in_a_fork(quietly)
    return list(json.loads((report / "report.json").read_text())["cases"])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.under_load", description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--load", type=int, default=machine.cores(), help="busy processes to start")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the reports here")
    options, outcomes, loads = parser.parse_args(), Counter[str](), []
    with contextlib.ExitStack() as stack:
        folder = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        for _ in range(options.load):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy.kill)
        services = stack.enter_context(contextlib.closing(Services(machine.cores())))
        for number in range(options.runs):
            for case in _run(services, folder / str(number)):
                is_alarm = case["outcome"] == "failed" or case["unreadable"]
                outcomes[
                    "false alarm" if is_alarm else case["known_failure"] or case["outcome"]
                ] += 1
                if is_alarm:
                    print(f"run {number}: {case['id']}\n{case['message']}", flush=True)
            loads.append(os.getloadavg()[0])
    print(
        f"{options.runs} runs at a load of {min(loads):.1f} to {max(loads):.1f}: {dict(outcomes)}"
    )
    return int(bool(outcomes["false alarm"]))


if __name__ == "__main__":
    sys.exit(main())
