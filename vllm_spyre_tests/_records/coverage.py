"""What a run planned to combine. `run.json` stores it, so that a report can say what really met."""

from vllm_spyre_tests._base.covering import Row
from vllm_spyre_tests._base.record import Record


class Combinations(Record):
    """The covering array of one backend: which values of its factors are to meet, and where."""

    backend: str
    strength: int
    """The array is for pairs of values if this is 2, and for triples if it is 3."""
    factors: dict[str, tuple[str, ...]]
    allowed: int
    """This many pairs, or triples, are possible on the backend."""
    forbidden: dict[str, tuple[str, ...]]
    """This maps a reason to the values and the pairs of values that it rules out."""
    engines: dict[str, Row]
    """This maps the id of each engine of the default run to its values."""
    over_budget: dict[str, Row] = {}
    """The budget of starts leaves these engines out of the default run."""
