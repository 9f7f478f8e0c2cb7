"""Tries faults one after another on one scratch copy, with vLLM imported only once."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from faultbank import top5
from faultbank.planting import Fault, copy_plugin, planted
from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._cli import fuzz, main
from vllm_spyre_tests._cli.check import run_pytest
from vllm_spyre_tests._cli.watch import in_a_fork
from vllm_spyre_tests._data import files
from vllm_spyre_tests._data.cases import NOT_STARTED, Case
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._processes import machine
from vllm_spyre_tests._runs.references import References
from vllm_spyre_tests._runs.services import Services

_LOADED_ON_IMPORT = ("platform.py",)


@dataclass(frozen=True)
class Result:
    fault: Fault
    caught_by: str = ""
    """The test, or for the fuzzer the size of its finding. Empty if the fault was missed."""
    top5: bool = False
    diagnosis: str = ""
    requests: int = 0


class Lane:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._plugin = copy_plugin(folder / "plugin")
        os.environ["PYTHONPATH"] = str(self._plugin.parent)
        self._services = Services(workers=machine.cores())

    def check(self, fault: Fault) -> Result:
        """A catch counts only if the engine started, and the test passes without the fault."""
        with planted(fault, self._plugin):
            report = self._pytest(fault, "planted", "-x")
        for case in _failures(report):
            name = case["id"].partition("::")[2]
            control = _cases(self._pytest(fault, "control", "-k", name))
            if [c["outcome"] for c in control] == ["passed"]:
                area = (case["diagnosis"] or {}).get("area", "cannot tell")
                test = name.replace(f"eager-{fault.mode}-{fault.model.rpartition('/')[2]}", "")
                return Result(
                    fault, test.replace("[]", "").replace("[-", "["), self._top5(report), area
                )
        return Result(fault)

    def fuzz(self, fault: Fault, minutes: float) -> Result:
        report = self._folder / f"{fault.id}-fuzz"
        where = ["--model", fault.model, "--mode", fault.mode, "--report", str(report)]
        arguments = main.parser().parse_args(
            ["fuzz", *where, "--minutes", str(minutes), "--seed", "0"]
        )
        with planted(fault, self._plugin):
            self._logged(fault, report, lambda: fuzz.run(arguments, self._services.addresses))
        for case, path in zip(_failures(report), report.glob("findings/*.json"), strict=False):
            requests = json.loads(path.read_text())["requests"]
            size = f"{len(requests)} request(s), {sum(len(r['prompt']) for r in requests)} prompt tokens"
            return Result(fault, size, diagnosis=case["diagnosis"]["area"], requests=len(requests))
        return Result(fault)

    def _pytest(self, fault: Fault, label: str, *extra: str) -> Path:
        report = self._folder / f"{fault.id}-{label}"
        options = {"model": fault.model, "mode": fault.mode, "backend": "eager", "report": report}
        arguments = [
            *(f"--vllm-{k}={v}" for k, v in options.items()),
            "-m",
            fault.selection,
            *extra,
        ]
        self._logged(fault, report, lambda: run_pytest(arguments, self._services))
        return report

    def _logged(self, fault: Fault, report: Path, action: Callable[[], int]) -> None:
        def quietly() -> int:
            with Path(f"{report}.log").open("w") as log:
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(log.fileno(), stream.fileno())
            return action()

        if fault.file in _LOADED_ON_IMPORT:
            self._services.close()
        self._services.launcher(registry.load("eager"))
        self._services.reference().close()
        in_a_fork(quietly)
        if fault.file in _LOADED_ON_IMPORT:
            self._services.close()

    def _top5(self, report: Path) -> bool:
        """On every transcript up to the kit's catch, those of known failures aside."""
        references = References(self._services, None, print)
        for path in report.glob("transcripts/*.json"):
            case = files.load(Case, path, "transcript")
            if case.weights and not case.known_failures:
                judge = Judge(case.criteria, references.recorded(case.weights, None, False))
                if top5.catches(case, judge):
                    return True
        return False


def _cases(report: Path) -> list[dict[str, Any]]:
    return list(json.loads((report / "report.json").read_text())["cases"])


def _failures(report: Path) -> list[dict[str, Any]]:
    failed = [case for case in _cases(report) if case["outcome"] == "failed" and case["findings"]]
    return [case for case in failed if not {*NOT_STARTED, "error"} & set(case["findings"])]
