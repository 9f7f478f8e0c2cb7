"""The report says which pairs of values met in an engine, and why the others did not.

`report.json` has an entry under `combinations` for each backend. Its `strength` is 2 for pairs and
3 for triples, and `allowed` is their number. These keys list them:

- `covered`: the mixed workload ran on an engine with those values, and used each of them.
- `not_shown`: the plan had such an engine, but its test was left out, skipped, was inconclusive or
  failed.
- `left_by_the_budget`: only an engine beyond the budget of starts has those values.
- `forbidden`: the values cannot meet on this backend. They are grouped by the reason.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from vllm_spyre_tests._base.covering import Meeting, Row, describe, meetings_in
from vllm_spyre_tests._records.coverage import Combinations

_MAX_EXAMPLES = 3


@dataclass(frozen=True)
class Coverage:
    """What became of each pair, or each triple, of a plan."""

    plan: Combinations
    covered: set[Meeting]
    not_shown: set[Meeting]
    left_by_the_budget: set[Meeting]

    @classmethod
    def of(cls, plan: Combinations, ran: Iterable[Row]) -> "Coverage":
        """Sort the plan's pairs, given the values of the engines on which the workload `ran`."""
        rows = [*plan.engines.values(), *plan.over_budget.values()]
        covered, in_budget, beyond = (
            {meeting for row in some for meeting in meetings_in(row, plan.strength)}
            for some in ((r for r in ran if r in rows), plan.engines.values(), rows)
        )
        return cls(plan, covered, in_budget - covered, beyond - in_budget - covered)

    @property
    def lists(self) -> dict[str, list[str]]:
        groups = ("covered", "not_shown", "left_by_the_budget")
        return {name: sorted(map(describe, getattr(self, name))) for name in groups}

    def as_json(self) -> dict[str, Any]:
        return self.plan.model_dump(mode="json", exclude={"engines", "over_budget"}) | self.lists

    def summary(self, verb: str = "met") -> str:
        plan = self.plan
        what = {1: "values", 2: "pairs", 3: "triples"}.get(plan.strength, "combinations")
        share = f"{len(self.covered):,} of {plan.allowed:,} allowed {what} {verb}"
        others = {
            "were planned and not shown": len(self.not_shown),
            "are left by the budget of starts": len(self.left_by_the_budget),
        }
        rest = "".join(f", {count:,} {text}" for text, count in others.items() if count)
        return f"combinations on {plan.backend}: {share}{rest}"


def preview(plan: Combinations) -> Iterator[str]:
    """Yield the lines with which `doctor` describes a plan that has not run."""
    coverage = Coverage.of(plan, plan.engines.values())
    yield coverage.summary(f"meet in {len(plan.engines)} engine(s)")
    yield from (f"  {name}: {', '.join(values)}" for name, values in plan.factors.items())
    if left := coverage.lists["left_by_the_budget"]:
        yield f"  left by the budget, and run by -m combinations: {_some_of(left)}"
    for reason, ruled_out in plan.forbidden.items():
        yield f"  forbidden, since {reason}: {_some_of(list(ruled_out))}"


def _some_of(names: list[str]) -> str:
    more = len(names) - _MAX_EXAMPLES
    return "; ".join(names[:_MAX_EXAMPLES]) + (f"; and {more:,} more" if more > 0 else "")
