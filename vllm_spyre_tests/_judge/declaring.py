"""The decorator `@check`, and the table of all declared checks."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import get_args

from vllm_spyre_tests._base.errors import UsageError, choose
from vllm_spyre_tests._base.terms import Observation
from vllm_spyre_tests._judge.evidence import CheckFunction, Evidence, Result
from vllm_spyre_tests._records.findings import CODES_OF_NO_CHECK, Finding
from vllm_spyre_tests._records.locations import Area

AREAS: tuple[Area, ...] = get_args(Area)


@dataclass(frozen=True, kw_only=True)
class Declared:
    """A check's function, with the arguments that `@check` was given."""

    function: CheckFunction
    codes: Mapping[str, Area]
    area: Area
    needs: Collection[Observation]
    backends: Collection[str]
    noisy: bool

    @property
    def package(self) -> str:
        return self.function.__module__.partition(".")[0]

    def __call__(self, evidence: Evidence) -> Result | None:
        """Run the check. An exception or an undeclared code becomes a finding of its own."""
        if cannot_tell := evidence.blind_to(*self.needs):
            return cannot_tell
        try:
            result = self.function(evidence)
            for finding in result.findings if result else ():
                choose(finding.code, self.codes, "code", "its declaration")  # raises if absent
        except Exception as error:
            text = f"the check {self.function.__name__!r} raised {type(error).__name__}: {error}"
            return Result(findings=[Finding(code="error", message=text)])
        return result


DECLARED: dict[str, Declared] = {}


def check(
    *,
    codes: Collection[str] | Mapping[str, Area] = (),
    area: Area = "cannot tell",
    needs: Collection[Observation] = (),
    backends: Collection[str] = (),
    noisy: bool = False,
) -> Callable[[CheckFunction], CheckFunction]:
    """Declare a function as a check, under the function's name.

    The function takes an `Evidence`. It returns a `Result`, or None where it does not apply.

    Args:
        codes: The codes that the check may report. A dict gives each code its own area.
        area: The part of the engine that a failure points at, which the diagnosis names.
        needs: What the check reads inside the engine. If the kit could not read one of them, the
            check is not called and answers "cannot tell".
        backends: If any are given, the check applies only to these backends.
        noisy: Set this if the check compares logprobs with the limits on errors. In 16 bits, a
            finding then stands only if it recurs once each token's own rounding error is measured.
    """

    def declare(function: CheckFunction) -> CheckFunction:
        name, origin = function.__name__, f"the check {function.__name__!r}"
        areas = codes if isinstance(codes, Mapping) else dict.fromkeys(codes, area)
        for named in (area, *areas.values()):
            choose(named, AREAS, "area", origin)
        for need in needs:
            choose(need, get_args(Observation), "observer", origin)
        if any(isinstance(names, str) for names in (codes, backends)):
            raise UsageError(f"{origin}: codes and backends are lists")
        if (other := DECLARED.get(name)) and other.function.__module__ != function.__module__:
            modules = f"{other.function.__module__} and {function.__module__}"
            raise UsageError(f"{origin} is declared in both {modules}")
        DECLARED[name] = Declared(
            function=function, codes=areas, area=area, needs=needs, backends=backends, noisy=noisy
        )
        return function

    return declare


def area_of(code: str) -> Area:
    """Return the part of the engine at which a finding with this code points."""
    tables = (CODES_OF_NO_CHECK, *(declared.codes for declared in DECLARED.values()))
    return next((areas[code] for areas in tables if code in areas), "cannot tell")
