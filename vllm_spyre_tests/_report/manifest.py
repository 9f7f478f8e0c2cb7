"""`run.json`, which says what a run planned to do, so that an incomplete run can be recognised."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

from vllm_spyre_tests._base import files
from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._records.coverage import Combinations

Extent = Literal["default", "named"]
"""This says whether a run had the default models and modes, or only those that were named."""


class Manifest(Record):
    """The content of `run.json`. It is written before the first test, and again at the end."""

    format: int = files.RECORDING_FORMAT
    complete: bool = False
    """The run reached its end, with a result for every test that it planned."""
    cases: int = 0
    """This is the number of files that the run wrote to `transcripts/`."""
    planned: tuple[str, ...] | None = None
    """These are the planned tests' ids. It is None before collection, and if `format` is 1."""
    identity: dict[str, str] = {}
    """This holds a digest of each thing that must be the same for the run to be resumed."""
    whole: dict[str, Extent] = {}
    """The keys are the backends on which no option left a test out."""
    combinations: tuple[Combinations, ...] = ()
    """These are the covering arrays, if any of their tests was selected."""
    unmeasured: tuple[str, ...] = ()
    """These say which engines `qualify` should have measured and could not, and why."""
    inputs: dict[str, str] = {}
    """This maps a test's id to the file of prompts or the scenario file that it ran."""

    def missing(self, present: Iterable[str]) -> list[str]:
        """Return the planned ids that are not `present`. A merged run may plan one id twice."""
        return list((Counter(self.planned or ()) - Counter(present)).elements())

    def count_missing(self, present: Sequence[str]) -> int:
        """Count the missing tests. Without planned ids, compare `cases` with the distinct ids."""
        if self.planned is None:
            return max(0, self.cases - len(set(present)))
        return len(self.missing(present))
