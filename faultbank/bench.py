"""Tries the faults of the bank one after another."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from faultbank import top5
from faultbank.planting import Fault, fix_for, planted, round_like
from faultbank.scratch import Scratch, without_triage
from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._base import files
from vllm_spyre_tests._base.terms import Capability, Precision
from vllm_spyre_tests._cli import fuzz, main
from vllm_spyre_tests._cli.check import run_pytest
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._records.findings import NOT_STARTED
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._report.ownership import transcripts_in
from vllm_spyre_tests._session.references import References

_MODE_MARKERS = {
    "static": "sb",
    "continuous": "cb",
    "chunked": "chunked_prefill or prefix_caching",  # prefix mode runs the same code
    "prefix": "prefix_caching",
}


@dataclass(frozen=True)
class Setting:
    """What a pass over the bank is run with."""

    plugin: str
    precision: Precision = "float32"
    replay: bool = True
    """Whether the backend keeps `SEEDED_REPLAY`."""
    model: str | None = None
    """In place of `tiny-llama`."""
    default_tier: bool = False
    """Only the tests that `check` runs with no options."""
    catchers: int = 1
    """How many tests should catch a fault before the search ends. 0 is all that do."""
    catch_only: bool = False
    """If this is true, no failure is located or shrunk."""


@dataclass(frozen=True)
class Catch:
    """What became of one fault."""

    fault: Fault
    caught_by: str = ""
    """The test, or for the fuzzer the size of its finding. Empty if the fault was missed."""
    checks: tuple[str, ...] = ()
    top5: bool = False
    diagnosis: str = ""
    location: dict[str, Any] | None = None
    noise_ratio: float | None = None
    """The engine's noise with the fault, over its format's."""
    requests: int = 0
    seconds: Mapping[str, float] = field(default_factory=dict)
    """What each test that caught it takes, without the fault."""


class Bench:
    """Plants each fault, and runs the tests that should catch it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._setting: Setting | None = None
        self._scratch = Scratch(folder)
        self._services = self._scratch.services
        self._passed: dict[str, float] = {}
        """The seconds of each test that is green without a fault."""

    def use(self, setting: Setting) -> None:
        if setting != self._setting:
            self._setting, self._passed = setting, {}
            self._scratch.copy(setting.plugin)
            self._plugin = self._scratch.plugin
            if setting.precision != "float32":
                round_like(setting.precision, self._plugin)

    def check(self, fault: Fault) -> Catch:
        """A fix counts only if all of the model's tests then pass, with its failure retired."""
        if fault.blinds:
            return self._blind_spot(fault)
        if not (fix := fix_for(fault)):
            return self._catch(fault)
        with planted(fix, self._plugin):
            report = self._pytest(fault, "fixed")
            hidden = [case for case in cases_in(report) if case["outcome"] == "failed"]
            self._passed |= _green(report)
            return Catch(fault) if hidden else self._catch(fault)

    def _blind_spot(self, fault: Fault) -> Catch:
        """It counts only if the same run has none without the fault."""
        with planted(fault, self._plugin):
            spots = _read(self._pytest(fault, "planted", selection=fault.try_first))["blind_spots"]
        if (
            not spots
            or _read(self._pytest(fault, "control", selection=fault.try_first))["blind_spots"]
        ):
            return Catch(fault)
        return Catch(
            fault, caught_by=f"exit 5: {spots[0].partition('. ')[0]}", diagnosis="cannot tell"
        )

    def _catch(self, fault: Fault) -> Catch:
        """A catch counts only if the test is green without the fault.

        The engine must also have started, unless the fault is one of starts.
        """
        assert self._setting
        wanted, result = self._setting.catchers, Catch(fault)
        selections = [fault.try_first, f"not ({fault.try_first})"] if fault.try_first else [""]
        if self._setting.precision in fault.under_the_rounding_of:
            del selections[1:]  # the rest of the suite would take minutes to miss it too
        starts_count = fault.is_of_starts or fault.stops_the_start
        for selection in selections:
            most = f"--maxfail={wanted - len(result.seconds) if wanted else 0}"
            with planted(fault, self._plugin):
                report = self._pytest(fault, "planted", most, selection=selection)
            failures = {name_of(case): case for case in _failures(report, starts_count)}
            if untried := failures.keys() - self._passed.keys():
                control = self._pytest(fault, "control", selection=" or ".join(untried))
                self._passed |= _green(control)
            seconds = {name: self._passed[name] for name in failures if name in self._passed}
            if seconds and not result.caught_by:
                result = self._first_catch(fault, failures[next(iter(seconds))], report)
            result = replace(result, seconds={**result.seconds, **seconds})
            if 0 < wanted <= len(result.seconds):
                break
        return result

    def _first_catch(self, fault: Fault, case: dict[str, Any], report: Path) -> Catch:
        engine = f"{case['backend']}-{fault.mode}-{case['model'].rpartition('/')[2]}"
        return Catch(
            fault,
            caught_by=name_of(case).replace(engine, "").replace("[]", "").replace("[-", "["),
            checks=tuple(check["name"] for check in case["checks"] if check["answer"] == "fails"),
            top5=self._top5(report),
            diagnosis=(case["diagnosis"] or {}).get("area", "cannot tell"),
            location=case["location"],
            noise_ratio=case["limits"]["noise_ratio"],
        )

    def fuzz(self, fault: Fault, minutes: float) -> Catch:
        report = self._folder / f"{fault.id}-fuzz"
        where = ["--model", fault.model, "--mode", fault.mode, "--report", str(report)]
        arguments = main.parser().parse_args(
            ["fuzz", *where, "--minutes", str(minutes), "--seed", "0"]
        )
        with planted(fault, self._plugin):
            self._logged(fault, report, lambda: fuzz.run(arguments, self._services.addresses))
        failures, findings = _failures(report), sorted(report.glob("repro/*.json"))
        if not (failures and findings):
            return Catch(fault)
        requests = json.loads(findings[0].read_text())["requests"]
        tokens = sum(len(request["prompt"]) for request in requests)
        return Catch(
            fault,
            caught_by=f"{len(requests)} request(s), {tokens} prompt tokens",
            diagnosis=failures[0]["diagnosis"]["area"],
            requests=len(requests),
        )

    def _pytest(self, fault: Fault, label: str, *extra: str, selection: str = "") -> Path:
        assert self._setting
        precision, model = self._setting.precision, self._setting.model or fault.model
        report = self._folder / f"{fault.id}-{precision}-{label}"
        options = {"model": model, "mode": fault.mode, "backend": fault.backend, "report": report}
        markers = "" if fault.blinds and not selection else fault.selection
        if fault.is_of_starts:
            options = {"report": report}
        elif (
            self._setting.default_tier and markers and registry.load(fault.backend).runs_by_default
        ):  # a named model or mode would get every test
            del options["model"], options["mode"]
            markers += f" and ({_MODE_MARKERS[fault.mode]})" if fault.part == "decoder" else ""
            name = model.rpartition("/")[2]
            selection = f"({name}- or {name}]) and ({selection or 'test'})"
        if fault.backend == "native":
            options["dtype"] = fault.dtype or precision
        lines = [f'retired_failures = ["{fault.after_fixing}"]'] if fault.after_fixing else []
        if precision != "float32":
            lines.append(f'hardware.cpu.precision = "{precision}"')
        if lines:
            options["config"] = config = self._folder / "settings.toml"
            config.write_text("\n".join(lines))
        arguments = [
            *(f"--vllm-{k}={v}" for k, v in options.items()),
            f"--junitxml={report}.xml",
            *("-m", markers, "-k", selection),
            *extra,
        ]
        self._logged(fault, report, lambda: run_pytest(arguments, self._services))
        return report

    def _logged(self, fault: Fault, report: Path, action: Callable[[], int]) -> None:
        def as_set() -> int:
            if self._setting and not self._setting.replay:
                backend = registry.load(fault.backend)
                backend.capabilities = set(backend.capabilities) - {Capability.SEEDED_REPLAY}
            if self._setting and self._setting.catch_only:
                with without_triage():
                    return action()
            return action()

        self._scratch.run(as_set, fault, [fault.backend], Path(f"{report}.log"))

    def _top5(self, report: Path) -> bool:
        """On every transcript up to the kit's catch, those of known failures aside."""
        if self._setting != Setting("vllm-spyre"):
            return False
        references = References(self._services, None)
        for path in transcripts_in(report):
            case = files.load(Recording, path, "transcript")
            if case.weights and not case.known_failures:
                judge = Judge(case.claims, references.recorded(case.weights, None, False), FEATURES)
                if top5.catches(case, judge):
                    return True
        return False


def _read(report: Path) -> dict[str, Any]:
    return dict(json.loads((report / "report.json").read_text()))


def cases_in(report: Path) -> list[dict[str, Any]]:
    return list(_read(report)["cases"])


def _failures(report: Path, starts_count: bool = False) -> list[dict[str, Any]]:
    unproven = {"error"} if starts_count else {"error", *NOT_STARTED}
    failed = [case for case in cases_in(report) if case["outcome"] == "failed" and case["findings"]]
    return [case for case in failed if unproven.isdisjoint(case["findings"])]


def name_of(case: dict[str, Any]) -> str:
    return str(case["id"]).rpartition("::")[2]


def is_green(case: dict[str, Any]) -> bool:
    return bool(case["outcome"] in ("passed", "known_failure") or case["inconclusive"])


def _green(report: Path) -> dict[str, float]:
    names = set(map(name_of, filter(is_green, cases_in(report))))
    tests = (test.attrib for test in ElementTree.parse(f"{report}.xml").iter("testcase"))
    return {test["name"]: float(test["time"]) for test in tests if test["name"] in names}
