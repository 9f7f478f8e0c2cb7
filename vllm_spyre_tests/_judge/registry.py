"""The checks: the kit's own in `checks/`, and any that another package or a conftest declares.

Declare one in your backend's module, or in a module that your package names under the entry point
`vllm_spyre_tests.checks`. A recording lists the added checks that apply to it. `judge` runs them
where that package is installed, and elsewhere calls the test inconclusive. A check in a
`conftest.py` works for the live run alone, and a known failure cannot name its codes. A check that
raises, or gives a code that it did not declare, fails the test.

A check may need the observers `"scheduler"`, `"pool"`, `"containers"`, `"metrics"`, `"cache_hits"`
and `"connector"`.
"""

import functools
import importlib.metadata
import pkgutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import get_args

from vllm_spyre_tests._base.errors import UsageError, choose
from vllm_spyre_tests._base.terms import Observation
from vllm_spyre_tests._judge import checks
from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._records.findings import CODES_OF_NO_CHECK, Finding
from vllm_spyre_tests._records.locations import Area

_GROUPS = ("vllm_spyre_tests.checks", "vllm_spyre_tests.backends")
_Function = Callable[[Evidence], Result | None]
_AREAS: tuple[Area, ...] = get_args(Area)


@dataclass(frozen=True, kw_only=True)
class Declared:
    """A check, with all that `check` was told of it."""

    function: _Function
    codes: Mapping[str, Area]
    area: Area
    needs: Collection[Observation]
    backends: Collection[str]
    noisy: bool

    @property
    def package(self) -> str:
        return self.function.__module__.partition(".")[0]

    def __call__(self, evidence: Evidence) -> Result | None:
        if blind := evidence.blind_to(*self.needs):
            return blind
        try:
            result = self.function(evidence)
            for finding in result.findings if result else ():
                choose(finding.code, self.codes, "code", "its declaration")
        except Exception as error:
            text = f"the check {self.function.__name__!r} raised {type(error).__name__}: {error}"
            return Result(findings=[Finding(code="error", message=text)])
        return result


_declared: dict[str, Declared] = {}


def check(
    *,
    codes: Collection[str] | Mapping[str, Area] = (),
    area: Area = "cannot tell",
    needs: Collection[Observation] = (),
    backends: Collection[str] = (),
    noisy: bool = False,
) -> Callable[[_Function], _Function]:
    """Declare a check, under its function's name. It gives None where it does not apply.

    `codes` are those of its findings, and `area` is where they show the fault to be. A dict gives
    each code its own area. The check cannot tell if one of the observers that it `needs` could not
    read the engine. With `backends` it applies only to those. Set `noisy` if it compares logprobs
    with the limits: in 16 bits it is then asked again, with each token's own noise measured, before
    a finding stands.
    """

    def declare(function: _Function) -> _Function:
        name, origin = function.__name__, f"the check {function.__name__!r}"
        areas = codes if isinstance(codes, Mapping) else dict.fromkeys(codes, area)
        for named in (area, *areas.values()):
            choose(named, _AREAS, "area", origin)
        for need in needs:
            choose(need, get_args(Observation), "observer", origin)
        if any(isinstance(names, str) for names in (codes, backends)):
            raise UsageError(f"{origin}: codes and backends are lists")
        if (other := _declared.get(name)) and other.function.__module__ != function.__module__:
            modules = f"{other.function.__module__} and {function.__module__}"
            raise UsageError(f"{origin} is declared in both {modules}")
        _declared[name] = Declared(
            function=function, codes=areas, area=area, needs=needs, backends=backends, noisy=noisy
        )
        return function

    return declare


@functools.cache
def built_in() -> dict[str, Declared]:
    """Causes come before their effects: a malformed output first, and then by area."""
    names = [module.name for module in pkgutil.iter_modules(checks.__path__)]
    for name in names:
        importlib.import_module(f"{checks.__name__}.{name}")
    names.sort(key=lambda name: (name != "shape", _AREAS.index(_declared[name].area)))
    return {name: _declared[name] for name in names}


def added() -> dict[str, Declared]:
    _load_entry_points()
    return {name: declared for name, declared in _declared.items() if name not in built_in()}


def codes() -> list[str]:
    every = (built_in() | added()).values()
    return [*{code: None for declared in every for code in declared.codes}, *CODES_OF_NO_CHECK]


def area_of(code: str) -> Area:
    tables = (CODES_OF_NO_CHECK, *(declared.codes for declared in _declared.values()))
    return next((areas[code] for areas in tables if code in areas), "cannot tell")


@functools.cache
def _load_entry_points() -> None:
    built_in()
    for point in (p for group in _GROUPS for p in importlib.metadata.entry_points(group=group)):
        try:
            importlib.import_module(point.module)
        except Exception as error:
            raise UsageError(f"{point.value} ({point.group}) failed to load: {error!r}") from error
