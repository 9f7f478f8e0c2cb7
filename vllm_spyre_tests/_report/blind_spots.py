"""A blind spot is something that a run should have checked and could not see. It makes the run exit
with 5. There are two kinds:

- The kit could not read something in an engine, such as its metrics or its scheduler. Declare that
  with `unreadable` in the configuration or the backend, and those tests are only inconclusive.
- A claimed feature took effect in no test of a whole run, as when no request ever hits the prefix
  cache. The backend claims its capabilities, and `[claims]` in the configuration may add more. A
  run is whole if no option such as `-k` or `-m` left out one of the backend's tests.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from vllm_spyre_tests._base.terms import OBSERVERS_OF_FEATURES, Capability
from vllm_spyre_tests._records.acceptance import advice_to_accept_unreadable
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.support import DEPLOYMENTS, MATRIX_ROWS
from vllm_spyre_tests._records.verdicts import Verdict
from vllm_spyre_tests._report.manifest import Extent
from vllm_spyre_tests._report.support import NOT_TESTED, Matrix

_RENAMED_ROWS = {
    Capability.JOIN_MID_DECODE: "continuous_batching",
    Capability.WARMUP_SHAPES: "static_batching",
}
"""These capabilities have a row of another name in the support matrix."""


class BlindSpots:
    """The blind spots of one run, which are gathered from its verdicts."""

    def __init__(self) -> None:
        self._unreadable: defaultdict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        """For each backend and hardware, this says why each unreadable thing could not be read."""
        self._tried: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        """For each backend and plugin, this holds the claimed features that a test was about."""
        self._declared_unreadable: set[tuple[str, str]] = set()
        """On these backends and plugins, something that shows a feature take effect, such as the
        scheduler, is declared `unreadable`.
        """

    def add(self, recording: Recording, verdict: Verdict) -> None:
        for name in verdict.unreadable:
            self._unreadable[verdict.backend, recording.section].setdefault(name, verdict.reason)
        if verdict.checked != "compared" or recording.skipped is not None:
            return
        key = verdict.backend, verdict.plugin
        # These are the claimed features that the test requires, or that its engine was asked for.
        claimed = {*recording.needs, *recording.started_with} & {*recording.claims.capabilities}
        if recording.kind != "decoder":  # A pooling model's batches are not a way of generating.
            claimed -= _RENAMED_ROWS.keys()
        self._tried[key].update(_RENAMED_ROWS.get(Capability(name), name) for name in claimed)
        if OBSERVERS_OF_FEATURES.intersection(recording.claims.unreadable):
            self._declared_unreadable.add(key)

    def lines(
        self, matrices: Mapping[tuple[str, str], Matrix], whole: Mapping[str, Extent]
    ) -> Iterator[str]:
        """Describe each blind spot. `whole` names the backends on which no test was left out.

        Its value is "default" if the run had the default models and modes. Every feature that is
        claimed to work is then due to take effect, even if no test was about it.
        """
        for (backend, hardware), reasons in self._unreadable.items():
            why = "; ".join(dict.fromkeys(reasons.values()))
            yield f"on {backend}, {why}. {advice_to_accept_unreadable(hardware, reasons)}"
        for key, tried in self._tried.items():
            backend, _ = key
            if backend not in whole or key in self._declared_unreadable:
                continue
            cells = matrices[key].tables()["features"]
            for name in MATRIX_ROWS:
                # The tests of deployments, such as Ray, are slow, so a default run leaves them out.
                is_due = whole[backend] == "default" and name not in DEPLOYMENTS
                is_claimed = name in tried or (is_due and cells[name].claim == "works")
                if is_claimed and cells[name].state == NOT_TESTED:
                    yield (
                        f"on {backend}, {name} is claimed, "
                        "and no test of the run saw it take effect"
                    )
