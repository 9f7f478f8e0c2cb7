"""The support matrix says what a run showed of each feature, pair of features and architecture.

- "works": a request had it in a test that passed. What the engine decides must have been seen, such
  as a cache hit, a prompt in several chunks, a draft or a preemption.
- "refused": the engine turned the request or the call down, or would not start with it.
- "ignored": the engine answered as if it had not been asked.
- "fails": a wrong answer or a crash is put down to it, even if that is a known failure.
- "not tested": no test showed any of these.

The table of fields lists every field of the installed vLLM's `SamplingParams`, `PoolingParams` and
HTTP requests, as the run's engines reported them. A new vLLM's new fields show there as not tested.

A request that goes wrong has many features, so the kit blames the one that passed in the fewest
tests. A wrong `min_p` then counts against `min_p`, and not against logprobs or Llama. This is a
rule of thumb, so read an entry's tests before you publish a "fails".
"""

# A pair counts where one request had both features. Among pairs, `temperature` stands for all the
# sampling settings.

# If the request is a plain one, its neighbours' features count too. For a known failure, only what
# all its requests share can be blamed. Wrong metrics, and lists or dicts that grow inside the
# engine, count against nothing.

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.support import GENERATION, MATRIX_ROWS, PAIRED, State, Support
from vllm_spyre_tests._records.verdicts import Verdict

NOT_TESTED = "not tested"
_PRECEDENCE: tuple[State, ...] = ("fails", "ignored", "works", "refused")
"""A cell has the first of these states that any of its tests showed."""
_PLAIN_FEATURES = (GENERATION, "logprobs", "continuous_batching", "server")
"""A request with only these features, and its architecture, counts as a plain one."""
_TRIAL = "a trial of the platform"
"""This stands in for a test's id where the platform declined (refused or ignored) a feature before
any engine started.
"""
_ARCHITECTURE_PREFIX = "architecture "
"""With this prefix, an architecture's name is one more feature of each request."""


@dataclass
class Cell:
    """One entry of the matrix, with its tests grouped by the state that each showed."""

    tests: defaultdict[State, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    known_failures: set[str] = field(default_factory=set)
    claim: State | None = None
    """The backend or the user says that the entry has this state."""
    unusable: str | None = None
    """This says why the kit has no model of this architecture."""

    @property
    def state(self) -> str:
        return next((state for state in _PRECEDENCE if self.tests.get(state)), NOT_TESTED)

    @property
    def contradicts(self) -> bool:
        return bool(self.claim) and self.state not in (self.claim, NOT_TESTED)


@dataclass(frozen=True)
class _Failure:
    """The features of a request that went wrong."""

    test: str
    features: frozenset[str]
    beside: frozenset[str]
    """These are the features of the request and of the rest of its scenario."""
    fields: frozenset[str]
    known: str | None
    """This is the id of the known failure that explains it, if there is one."""


class Matrix:
    """The support matrix of one backend with one plugin."""

    def __init__(self) -> None:
        self._seen: defaultdict[str, Cell] = defaultdict(Cell)
        """A key is a feature, or two joined by a plus. The cells hold no failures yet."""
        self._failures: list[_Failure] = []
        self._claims = Support()
        self._fields: defaultdict[str, Cell] = defaultdict(Cell)
        """These are the fields that were sent, and `_all_fields` those that vLLM has."""
        self._all_fields: set[str] = set()

    def add(self, recording: Recording, verdict: Verdict) -> None:
        self._claims = self._claims.overruled_by(recording.claims.support)
        for name, state in recording.declined.items():
            self._seen[name].tests[state][_TRIAL] = None
        for interface, names in recording.facts.request_fields.items() if recording.facts else ():
            self._all_fields.update(f"{interface}.{name}" for name in names)
        architecture_feature = set()
        weights = recording.weights
        if architecture := weights.architecture if weights else recording.architecture:
            architecture_feature = {name := _ARCHITECTURE_PREFIX + architecture}
            cell = self._seen[name]
            if recording.skip_cause == "unusable model":
                cell.unusable = recording.skipped
            if recording.skip_cause == "unsupported architecture":
                cell.tests["refused"][verdict.id] = None
        # A use is the features that met in one request, and what came of that request.
        for use in verdict.uses:
            features = use.features | (
                architecture_feature if use.state in ("works", "fails") else set()
            )
            if use.state == "fails":
                beside, known = features | use.beside, verdict.known_failure
                self._failures.append(_Failure(verdict.id, features, beside, use.fields, known))
                continue
            for name in use.fields:
                self._fields[name].tests[use.state][verdict.id] = None
            for name in (*features, *_pairs(features)):
                self._seen[name].tests[use.state][verdict.id] = None

    def tables(self) -> dict[str, dict[str, Cell]]:
        """Return the four tables. A pair that no test has is left out, unless it is claimed."""
        cells: defaultdict[str, Cell] = defaultdict(Cell)
        for name, cell in self._seen.items():
            cells[name] = copy.deepcopy(cell)
        fields = {name: copy.deepcopy(self._fields[name]) for name in sorted(self._all_fields)}
        for failure, blamed in self._blamed():
            pairs = [pair for pair in _pairs(failure.features) if blamed & {*pair.split("+")}]
            # A field is blamed with the feature of its name, or if no passing test had it.
            blamed_fields = [
                fields[name]
                for name in failure.fields & fields.keys()
                if name.partition(".")[2] in blamed or not self._fields[name].tests
            ]
            for cell in (*(cells[name] for name in (*blamed, *pairs)), *blamed_fields):
                cell.tests["fails"][failure.test] = None
                cell.known_failures.update(filter(None, [failure.known]))
        for name, claim in self._claims.features.items():
            cells[name].claim = claim
        for name, claim in self._claims.architectures.items():
            cells[_ARCHITECTURE_PREFIX + name].claim = claim
        return {
            "features": {name: cells[name] for name in MATRIX_ROWS},
            "pairs": {name: cells[name] for name in sorted(cells) if "+" in name},
            "architectures": {
                name.removeprefix(_ARCHITECTURE_PREFIX): cells[name]
                for name in sorted(cells)
                if name.startswith(_ARCHITECTURE_PREFIX)
            },
            "fields": fields,
        }

    def contradictions(self) -> Iterator[str]:
        for name, cell in (entry for table in self.tables().values() for entry in table.items()):
            if cell.contradicts:
                (test, *_) = next(cell.tests[state] for state in _PRECEDENCE if state == cell.state)
                yield f"{name} is claimed as {cell.claim!r}, and {test} shows {cell.state!r}"

    def _blamed(self) -> Iterator[tuple[_Failure, set[str]]]:
        """Yield each failure with the features that are blamed for it.

        Of the features that all the requests with one cause share, those that passed in the fewest
        tests are blamed. A failure that is not a known one is a cause by itself. If the requests
        are plain, the features of their neighbours count too. If a known failure points at plain
        generation among others, it shows in every request, and so counts against generation alone.
        """
        causes = defaultdict(list)
        for number, failure in enumerate(self._failures):
            causes[failure.known or number].append(failure)
        for failures in causes.values():
            shared = frozenset.intersection(*(failure.features for failure in failures))
            if all(
                name in _PLAIN_FEATURES or name.startswith(_ARCHITECTURE_PREFIX) for name in shared
            ):
                shared = frozenset.intersection(*(failure.beside for failure in failures))
            for failure in failures:
                passes = {name: self._passes(name) for name in shared or failure.features}
                blamed = {name for name in passes if passes[name] == min(passes.values())}
                yield failure, {GENERATION} if failure.known and GENERATION in blamed else blamed

    def _passes(self, name: str) -> int:
        return len(self._seen[name].tests.get("works", ())) if name in self._seen else 0


def _pairs(features: frozenset[str]) -> list[str]:
    paired = sorted(features.intersection(PAIRED))
    return ["+".join(pair) for pair in itertools.combinations(paired, 2)]
