"""`run.json`: what a run set out to do, so that anything less shows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

from vllm_spyre_tests._base import files
from vllm_spyre_tests._base.record import Record

Extent = Literal["default", "named"]
"""Whether a run had the default models and modes, or only those that were named."""


class Manifest(Record):
    """Written before the first test, and again when the run ends."""

    format: int = files.RECORDING_FORMAT
    complete: bool = False
    """The run reached its end, with a case for every test that it planned."""
    cases: int = 0
    """How many transcripts it wrote."""
    planned: tuple[str, ...] | None = None
    """The id of every case. None until the tests are collected, and in format 1."""
    identity: dict[str, str] = {}
    """A digest of each thing that must be the same for the run to be resumed."""
    whole: dict[str, Extent] = {}
    """The backends on which no option left a test out."""
    inputs: dict[str, str] = {}
    """By the id of a case: the file of prompts or the scenario file that it ran."""

    def missing(self, present: Iterable[str]) -> list[str]:
        """The planned ids that are not among these. A merged run may plan one id twice."""
        return list((Counter(self.planned or ()) - Counter(present)).elements())

    def count_missing(self, present: Sequence[str]) -> int:
        """Without a plan there is only a count, to which a duplicate adds nothing."""
        if self.planned is None:
            return max(0, self.cases - len(set(present)))
        return len(self.missing(present))
