"""Tries faults one after another on one scratch copy, with vLLM imported only once."""

import json
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from faultbank import top5
from faultbank.planting import Fault, copy_plugin, mend_for, planted, round_like
from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._cli import fuzz, main
from vllm_spyre_tests._cli.check import run_pytest
from vllm_spyre_tests._cli.watch import in_a_fork
from vllm_spyre_tests._data import files
from vllm_spyre_tests._data.cases import NOT_STARTED, Case
from vllm_spyre_tests._data.terms import Capability, Precision
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._processes import machine
from vllm_spyre_tests._runs.references import References
from vllm_spyre_tests._runs.services import Services

_LOADED_ON_IMPORT = ("platform.py",)


@dataclass(frozen=True)
class Setting:
    """What a pass over the bank is run with."""

    plugin: str
    precision: Precision = "float32"
    replay: bool = True
    """Whether the backend keeps `SEEDED_REPLAY`."""
    model: str | None = None
    """In place of `tiny-llama`."""


@dataclass(frozen=True)
class Result:
    """What became of one fault."""

    fault: Fault
    caught_by: str = ""
    """The test, or for the fuzzer the size of its finding. Empty if the fault was missed."""
    checks: tuple[str, ...] = ()
    top5: bool = False
    diagnosis: str = ""
    requests: int = 0


class Lane:
    """One scratch copy of the plugin, and the services that import it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._setting: Setting | None = None
        os.environ["PYTHONPATH"] = str(folder / "plugin")
        self._services = Services(workers=machine.cores())
        self._passed: set[str] = set()

    def use(self, setting: Setting) -> None:
        if setting != self._setting:
            self._setting, self._passed = setting, set()
            self._services.close()
            shutil.rmtree(self._folder / "plugin", ignore_errors=True)
            self._plugin = copy_plugin(self._folder / "plugin", setting.plugin.replace("-", "_"))
            if setting.precision != "float32":
                round_like(setting.precision, self._plugin)

    def check(self, fault: Fault) -> Result:
        """A mend counts only if all of the model's tests then pass, with its failure retired."""
        if not (mend := mend_for(fault)):
            return self._catch(fault)
        with planted(mend, self._plugin):
            cases = _cases(self._pytest(fault, "mended"))
            hidden = [case for case in cases if case["outcome"] == "failed"]
            self._passed |= {c["id"].rpartition("::")[2] for c in cases if c["outcome"] == "passed"}
            return Result(fault) if hidden else self._catch(fault)

    def _catch(self, fault: Fault) -> Result:
        """A catch counts only if the engine started, and the test is green without the fault."""
        selections = [fault.try_first, f"not ({fault.try_first})"] if fault.try_first else [""]
        if self._setting and self._setting.precision in fault.under_the_rounding_of:
            del selections[1:]  # the rest of the suite would take minutes to miss it too
        for selection in selections:
            with planted(fault, self._plugin):
                report = self._pytest(fault, "planted", "-x", "-k", selection)
            for case in _failures(report):
                name = case["id"].rpartition("::")[2]
                if self._passes(fault, name):
                    engine = f"{case['backend']}-{fault.mode}-{case['model'].rpartition('/')[2]}"
                    return Result(
                        fault,
                        caught_by=name.replace(engine, "").replace("[]", "").replace("[-", "["),
                        checks=tuple(c["name"] for c in case["checks"] if c["answer"] == "fails"),
                        top5=self._top5(report),
                        diagnosis=(case["diagnosis"] or {}).get("area", "cannot tell"),
                    )
        return Result(fault)

    def _passes(self, fault: Fault, name: str) -> bool:
        if name not in self._passed:
            control = _cases(self._pytest(fault, "control", "-k", name))
            if [case["outcome"] for case in control] in (["passed"], ["known_failure"]):
                self._passed.add(name)
        return name in self._passed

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
        assert self._setting
        precision, model = self._setting.precision, self._setting.model or fault.model
        report = self._folder / f"{fault.id}-{precision}-{label}"
        options = {"model": model, "mode": fault.mode, "backend": fault.backend, "report": report}
        if fault.backend == "native":
            options["dtype"] = precision
        lines = [f'retired_failures = ["{fault.after_mending}"]'] if fault.after_mending else []
        if precision != "float32":
            lines.append(f'hardware.cpu.precision = "{precision}"')
        if lines:
            options["config"] = config = self._folder / "settings.toml"
            config.write_text("\n".join(lines))
        arguments = [
            *(f"--vllm-{k}={v}" for k, v in options.items()),
            "-m",
            fault.selection,
            *extra,
        ]
        self._logged(fault, report, lambda: run_pytest(arguments, self._services))
        return report

    def _logged(self, fault: Fault, report: Path, action: Callable[[], int]) -> None:
        backend = registry.load(fault.backend)
        on_import = fault.plugin == "vllm" or fault.file in _LOADED_ON_IMPORT

        def quietly() -> int:
            with Path(f"{report}.log").open("w") as log:
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(log.fileno(), stream.fileno())
            if self._setting and not self._setting.replay:
                backend.capabilities = set(backend.capabilities) - {Capability.SEEDED_REPLAY}
            return action()

        if on_import:
            self._services.close()
        self._services.launcher(backend)
        self._services.reference().close()
        in_a_fork(quietly)
        if on_import:
            self._services.close()

    def _top5(self, report: Path) -> bool:
        """On every transcript up to the kit's catch, those of known failures aside."""
        if self._setting != Setting("vllm-spyre"):
            return False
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
