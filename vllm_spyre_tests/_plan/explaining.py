"""`--explain` says why a test runs on an engine, or why it does not."""

from collections import defaultdict
from collections.abc import Iterator

from vllm_spyre_tests._plan.selection import Test, fitting_rule, pace_rule, why_skip
from vllm_spyre_tests._plan.targets import Target

_MAX_NAMED = 3


class Explanation:
    """This gathers the deciding rule for each test and engine whose id has all the user's words."""

    def __init__(self, words: str) -> None:
        self._words = words.split()
        self._by_test: dict[str, dict[str, dict[str, None]]] = defaultdict(
            lambda: defaultdict(dict)
        )
        """For each test function, this maps a verdict with its reason to the engines that have it."""

    def add_unless_it_applies(self, test: Test, target: Target) -> None:
        if (rule := fitting_rule(test, target)).outcome != "runs":
            self._add(test, target, f"{rule.outcome}: {rule.reason}")

    def add_collected(self, test: Test, target: Target) -> None:
        rule, opt_in = pace_rule(test, target), sorted(test.marks & {"slow", "full_model"})
        if rule.outcome != "runs":
            verdict = f"{rule.outcome}: {rule.reason}"
        elif opt_in:
            verdict = f"is slow: the test or its model is marked `{opt_in[0]}`"
        elif reason := why_skip(test, target):
            verdict = f"skips: {reason}"
        else:
            verdict = f"runs: {rule.reason}"
        self._add(test, target, verdict)

    def _add(self, test: Test, target: Target, verdict: str) -> None:
        function, _, parameters = test.name.partition("[")
        whole_id = f"{function}[{target.id}{f'-{parameters}' if parameters else ']'}"
        if all(word in whole_id for word in self._words):
            self._by_test[function][verdict][target.id] = None

    def lines(self) -> Iterator[str]:
        if not self._by_test:
            yield f"No test's id has all of these words: {' '.join(self._words)}"
        for function, verdicts in self._by_test.items():
            yield function
            for verdict in sorted(verdicts, reverse=True):
                named, more = [*verdicts[verdict]][:_MAX_NAMED], len(verdicts[verdict]) - _MAX_NAMED
                yield f"  {verdict}"
                yield f"    on {', '.join(named)}" + (f" and {more} more" if more > 0 else "")
