"""Many faults need two things to meet, such as images and tensor parallelism. So the kit plans a
*covering array*: a small set of engines in which every pair of values that the backend allows meets
at least once. `--strength 3` makes every triple meet. The same versions and settings always give
the same plan.

Each of those engines runs the tests marked `combinations`. The suite has one, a short workload that
mixes the features of requests. It is inconclusive unless it really used each of the engine's
features, for example by hitting the prefix cache or by having a draft accepted.

A backend may have a budget of starts for the main engines and the array together: 15 on an
accelerator, and 40 on vLLM's own CPU platform. spyre-inference has 10 on a card, and 24 without
one. The main engines come first, and then those that add the most pairs. The tests of the rest are
slow. `--max-starts N` sets another budget, and a strength above 2 has none unless you give one.

A pair is left out if a known failure stops its engines or spoils all their answers. `doctor` and
the report list the pairs that are covered, those that cannot meet, and those that the budget left
out.
"""

# A switch may replace a whole code path. So each pair of the other values meets in an engine that
# has every switch at its default, as most users run it. Likewise, a pair that does not need
# `rehearsal` meets on `eager`, where float32 gives tighter limits and nothing has to be traced. And
# one that does not need a pooling model meets on a decoder, since pooling has a scheduler and a
# runner of its own.
# Engines that start anyway for other tests run the workload too, and their pairs count. The rest of
# the array is then thinned: an engine is dropped, or loses a costly value such as a second worker,
# if other engines can take over its pairs.

import functools
import heapq
import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from vllm_spyre_tests._base.covering import (
    Meeting,
    Row,
    Value,
    covering_array,
    describe,
    meetings_in,
)
from vllm_spyre_tests._base.options import EngineOptions, digest, merged
from vllm_spyre_tests._base.terms import POOLING_KINDS, Mode
from vllm_spyre_tests._plan.factors import choices_for, values_of
from vllm_spyre_tests._plan.spec import Choice, EngineSpec
from vllm_spyre_tests._plan.thinning import thinned
from vllm_spyre_tests._plan.variations import with_options
from vllm_spyre_tests._records.coverage import Combinations

_STARTS_FOR_THE_COMPILE_CACHE = 2
"""A default run also starts one engine from a cold compile cache, and again from the warm one."""
_COSTLY = ("backend", "model", "tensor_parallel", "parallel", "interface")
"""Of these factors, each value but the first may take much longer to start or to run."""
_NOT_TOGETHER = "the backend has no engine with both"


@dataclass(frozen=True)
class _Base:
    """A planned engine that the array may vary."""

    spec: EngineSpec
    row: Row
    choices: dict[Value, Choice]
    """The engine can have each of these values."""
    refusals: dict[Value, str]
    """This says why the engine cannot have each of these."""


class _CodePath(NamedTuple):
    """The ways in which an engine leaves the usual code path."""

    rehearsal: bool
    switches: bool
    pooling: bool

    @classmethod
    def of(cls, base: _Base, switches: bool) -> "_CodePath":
        return cls(base.spec.is_rehearsal, switches, base.spec.setup.kind in POOLING_KINDS)


def combine(planned: Sequence[EngineSpec]) -> tuple[list[EngineSpec], Combinations | None]:
    """Return the engines of the covering array, and its description.

    `planned` has the engines of one backend, followed by those of its rehearsal. An engine that is
    returned may equal a planned one, and then takes its place.
    """
    array = _Array(planned)
    if not array.bases:
        return [], None
    first = array.bases[0].spec
    settings, backend, strength = first.settings, first.backend, array.strength
    given = [array.plain | base.row for base in array.bases if _starts_anyway(base.spec)]
    rows = _most_covering_first(array.rows(given), given, array)
    budget = settings.max_starts or (backend.max_starts if settings.strength <= 2 else None)
    taken = sum(spec.is_main and spec.starts for spec in planned) + _STARTS_FOR_THE_COMPILE_CACHE
    count = len(given) + (len(rows) if budget is None else max(budget - taken, 0))
    specs = [
        replace(array.engine(row), combination=row, over_budget=number >= count)
        for number, row in enumerate([*given, *rows])
    ]
    return specs, Combinations(
        backend=backend.name,
        strength=strength,
        factors=array.factors,
        allowed=array.count_allowed(),
        forbidden=array.reasons(),
        engines={spec.id: spec.combination for spec in specs if not spec.over_budget},
        over_budget={spec.id: spec.combination for spec in specs if spec.over_budget},
    )


class _Array:
    """The factors of one backend, with their values and the pairs that cannot meet."""

    def __init__(self, planned: Sequence[EngineSpec]) -> None:
        self._left_out: dict[Value, str] = {}
        """This says why no engine can have each of these values."""
        self._with_dtype = any(len(spec.backend.dtypes) > 1 for spec in planned)
        self.bases = [self._base(s) for s in sorted(self._usable(planned), key=_preference)]
        self._choices = {v: choice for base in self.bases for v, choice in base.choices.items()}
        self.plain: Row = {choice.factor: choice.plain for choice in self._choices.values()}
        self._switches = {c.factor for c in self._choices.values() if c.mark == "switches"}
        self._has: dict[Value, int] = defaultdict(int)
        """For each value, the bits of this number mark the bases that can have it."""
        for number, base in enumerate(self.bases):
            for value in (*base.row.items(), *self.plain.items(), *base.choices):
                self._has[value] |= 1 << number
            self._left_out = base.refusals | self._left_out
        factors = defaultdict(list)
        for name, label in self._has:
            factors[name].append(label)
        self.factors = {name: values for name, values in factors.items() if len(values) > 1}
        for base, name in itertools.product(self.bases, factors.keys() - self.factors.keys()):
            del base.row[name]  # every engine has the same value
        self._first = {name: values[0] for name, values in self.factors.items()}
        self._by_row = {tuple(base.row.values()): base for base in self.bases}
        self.strength = (
            max(min(planned[0].settings.strength, len(self.factors)), 1) if planned else 2
        )
        self._forbidden = {
            pair: reason for pair in self._every_meeting(2) if (reason := self._why_not(pair))
        }

    def _usable(self, planned: Sequence[EngineSpec]) -> Iterator[EngineSpec]:
        """Yield the planned engines of one model for each set of traits."""
        offered = [
            spec
            for spec in planned
            if spec.purpose != "long prompts"
            and spec.executor in (None, spec.axes.executors[0])
            and spec.model.tests not in ("basic", "sweep")
            and not {"slow", "full_model"} & {*spec.model.marks}
        ]
        generated_kinds = {spec.setup.kind for spec in offered if spec.is_generated}
        models: dict[object, str] = {}
        for spec in offered:
            setup, checkpoint = spec.setup, spec.checkpoint
            if setup.kind in generated_kinds and not spec.is_generated:
                continue
            architecture = checkpoint.architecture or spec.short_name
            traits = (
                setup.kind,
                architecture,
                setup.multimodal,
                setup.recurrent,
                checkpoint.quantized,
            )
            if models.setdefault(traits, spec.short_name) != spec.short_name:
                continue
            if reason := _why_unusable(spec):
                for value in values_of(spec, self._with_dtype).items():
                    self._left_out.setdefault(value, reason)
            else:
                yield spec

    def _base(self, spec: EngineSpec) -> _Base:
        base = _Base(spec, values_of(spec, self._with_dtype), {}, {})
        for choice in choices_for(spec):
            if reason := choice.why_not or _why_not_with(spec, [choice]):
                base.refusals[choice.factor, choice.value] = reason
            else:
                base.choices[choice.factor, choice.value] = choice
        return base

    def _every_meeting(self, strength: int) -> Iterator[Meeting]:
        values = [[(name, v) for v in self.factors[name]] for name in sorted(self.factors)]
        for some_factors in itertools.combinations(values, strength):
            yield from itertools.product(*some_factors)

    def _bases_with(self, values: Iterable[Value]) -> Iterator[_Base]:
        bits = functools.reduce(operator.and_, (self._has[value] for value in values))
        return (base for number, base in enumerate(self.bases) if bits >> number & 1)

    def _why_not(self, pair: Meeting) -> str | None:
        reason = None
        for base in self._bases_with(pair):
            if not (reason := self._why_not_on(base, pair)):
                return None
        refusals = (
            base.refusals.get(other)
            for one, other in (pair, pair[::-1])
            for base in self._bases_with([one])
        )
        return reason or next(filter(None, refusals), _NOT_TOGETHER)

    def _why_not_on(self, base: _Base, values: Iterable[Value]) -> str | None:
        changes = [value for value in values if value in self._choices]
        if not base.choices.keys() >= {*changes}:
            return _NOT_TOGETHER
        choices = [base.choices[value] for value in changes]
        return _why_not_with(base.spec, choices) if len(choices) > 1 else None

    def _base_of(self, row: Row) -> _Base | None:
        return self._by_row.get(tuple(row[name] for name in self.bases[0].row))

    def traits_of(self, row: Row) -> Row:
        """Return those traits of the row's model for which a device needs kernels of their own."""
        base = self._base_of(row)
        assert base
        setup, checkpoint = base.spec.setup, base.spec.checkpoint
        traits = {
            "quantized": checkpoint.quantized,
            "images": setup.multimodal,
            "experts": checkpoint.experts,
            "recurrent": setup.recurrent,
        }
        return {name: "yes" for name, has_it in traits.items() if has_it}

    def features_of(self, row: Row) -> Row:
        """Return the row's values, but for its model and its switches."""
        return {name: row[name] for name in row.keys() - self._switches - {"model"}}

    def shown_by(self, row: Row) -> set[Meeting]:
        """Return the meetings of the row's own code path. A row that cannot be shows none."""
        if not (base := self._base_of(row)) or self._why_not_on(base, row.items()):
            return set()
        turned = any(row[name] != self.plain[name] for name in self._switches)
        paths = {_CodePath.of(base, turned), _CodePath.of(base, switches=True)}
        return {m for m in meetings_in(row, self.strength) if self._allowed.get(m) in paths}

    def rows(self, given: Sequence[Row]) -> list[Row]:
        """Return rows that hold every allowed meeting that the `given` lack, as cheaply as may be.

        The library pairs the values of the usual code path, and then the switches. It knows only the
        forbidden pairs, so where three values clash, its row gets another value. More rows then take
        all that is still missing.
        """
        rows: list[Row] = []
        counts = Counter(meeting for row in given for meeting in self.shown_by(row))

        def add(row: Row) -> None:
            rows.append(row)
            counts.update(self.shown_by(row))

        for names in (
            self.factors.keys() - self._switches - {"backend"},
            {*self._switches, "mode"},
        ):
            factors = {name: values for name, values in self.factors.items() if name in names}
            made = [self._first | row for row in self._from_the_library(factors)]
            for row in filter(self.shown_by, made):
                add(row)
            for row in itertools.filterfalse(self.shown_by, made):
                others = (row | {name: v} for name, values in factors.items() for v in values)
                if mended := list(filter(self.shown_by, others)):
                    add(max(mended, key=lambda row: sum(not counts[m] for m in self.shown_by(row))))
        for path in sorted({*self._allowed.values()}):
            wanted = [meeting for meeting, needed in self._allowed.items() if needed == path]
            # A row that turns every switch pairs them all with its model at once.
            wanted.sort(key=lambda m: (len(self.plain.items() & {*m}), "model" not in dict(m)))
            if path.rehearsal:
                wanted.sort(key=lambda m: _preference(next(self._bases_with(m)).spec))
            while wanted := [meeting for meeting in wanted if not counts[meeting]]:
                add(self._row_with(wanted))
        costly = [name for name in _COSTLY if name in self.factors]
        rows.sort(key=lambda row: [row[name] == self._first[name] for name in costly])
        # The first mode is no cheaper than the others, and the last one runs the most code.
        cheapest = {name: value for name, value in self._first.items() if name != "mode"}
        return thinned(rows, given, self.shown_by, cheapest, costly)

    def _from_the_library(self, factors: dict[str, list[str]]) -> list[Row]:
        """Return rows that cover these factors, for an engine with the first value of each other."""
        others = {value for value in self._first.items() if value[0] not in factors}
        possible = {
            name: [
                v
                for v in values
                if not any(tuple(sorted([(name, v), other])) in self._forbidden for other in others)
            ]
            for name, values in factors.items()
        }
        forbidden = [p for p in self._forbidden if all(v in possible.get(n, ()) for n, v in p)]
        return covering_array(possible, forbidden, self.strength)

    def _row_with(self, meetings: Sequence[Meeting]) -> Row:
        """Return a row that has the first of these meetings, and each later one that still fits."""
        row: Row = {}
        path = self._allowed[meetings[0]]
        for meeting in meetings:
            fits = all(row.get(name, value) == value for name, value in meeting)
            if fits and any(name not in row for name, _ in meeting):
                base = self._base_for((grown := row | dict(meeting)).items())
                row = grown if base and _CodePath.of(base, path.switches) == path else row
        base = self._base_for(row.items())
        assert base
        return self.plain | base.row | row

    def _base_for(self, values: Collection[Value]) -> _Base | None:
        """Return the first planned engine that can have all these values."""
        return next((b for b in self._bases_with(values) if not self._why_not_on(b, values)), None)

    @functools.cached_property
    def _allowed(self) -> dict[Meeting, _CodePath]:
        """This maps each allowed meeting to the most usual code path on which it can happen."""
        return {
            meeting: _CodePath.of(base, not self._switches.isdisjoint(dict(meeting)))
            for meeting in self._every_meeting(self.strength)
            if self._forbidden.keys().isdisjoint(itertools.combinations(meeting, 2))
            and (base := self._base_for(meeting))
        }

    def count_allowed(self) -> int:
        return len(self._allowed)

    def reasons(self) -> dict[str, list[str]]:
        """Group the values and the pairs that cannot be by their reason."""
        grouped = defaultdict(list)
        for value, reason in sorted(self._left_out.items()):
            if value not in self._has:
                grouped[reason].append(describe((value,)))
        for pair, reason in self._forbidden.items():
            grouped[reason].append(describe(pair))
        return grouped

    def engine(self, row: Row) -> EngineSpec:
        base = self._base_of(row)
        assert base
        choices = [base.choices[value] for value in row.items() if value in self._choices]
        options = _options_of(choices)
        if options.env or options.engine_args:
            options = options.but(name=f"mix_{digest(row)}")
        spec = with_options(base.spec, options, "suite")
        marks = [*(choice.mark for choice in choices), "server" * spec.server]
        return replace(spec, marks_of_values=tuple(filter(None, marks)))


def _starts_anyway(spec: EngineSpec) -> bool:
    """Say whether a default run has this engine for its other tests, so that its row is free."""
    is_cheap = spec.purpose == "all tests" and not spec.backend.costly_starts
    return spec.is_main or (
        is_cheap and spec.is_plain and spec.in_last_mode and not spec.in_extra_dtype
    )


def _preference(spec: EngineSpec) -> tuple[bool, bool, int]:
    """Put the usual code path first. Rehearsals are few, so each has the last mode that it can."""
    mode = [*Mode].index(spec.setup.mode) * spec.is_rehearsal
    return spec.is_rehearsal, spec.setup.kind in POOLING_KINDS, -mode


def _options_of(choices: Sequence[Choice]) -> EngineOptions:
    options: dict[str, Any] = functools.reduce(merged, (choice.options for choice in choices), {})
    refusable = [word for choice in choices for word in choice.options.get("may_refuse", ())]
    return EngineOptions(**options | {"may_refuse": refusable})


def _why_unusable(spec: EngineSpec) -> str | None:
    if not spec.claims_its_architecture:
        return f"{spec.backend.plugin} does not list the architecture"
    return spec.skip_reason or _known_breakdown(spec, spec.id)


def _why_not_with(spec: EngineSpec, choices: Sequence[Choice]) -> str | None:
    """Say why the engine cannot have all these values, given that it could have each of them."""
    factors = {choice.factor for choice in choices}
    for choice in choices:
        for factor in factors & choice.excludes.keys():
            return choice.excludes[factor]
    devices = spec.setup.tensor_parallel * math.prod(choice.devices for choice in choices)
    if devices > 1 and devices > spec.backend.device_count():
        return "there are too few devices"
    labels = [choice.label for choice in choices if choice.label]
    if others := [choice for choice in choices if not choice.label]:
        labels.append(_options_of(others).label)
    return next(filter(None, (_known_breakdown(spec, f"{spec.id}-{x}") for x in labels)), None)


def _known_breakdown(spec: EngineSpec, engine: str) -> str | None:
    """Name a known failure that would hide any other fault on the engine of this id."""
    for known in spec.known_failures:
        is_unavoidable = known.where.engines or (known.is_in_every_test and not known.when)
        hides_all = known.stops_the_engine or (known.is_of_arithmetic and known.when == "True")
        if is_unavoidable and hides_all and known.where.has_engine(engine):
            return f"the known failure {known.id} would hide any other fault"
    return None


def _most_covering_first(rows: Sequence[Row], given: Sequence[Row], array: _Array) -> list[Row]:
    """Order the rows by the meetings that each adds, and drop those that add none.

    A small budget should reach each kind of kernel, each model and each feature before it pairs them.
    So a model with a new trait goes first, then a row with a new feature, and then one with any value
    that no earlier row has.
    """

    def held_by(row: Row) -> tuple[set[Meeting], ...]:
        values = (array.traits_of(row), array.features_of(row), row)
        return *(meetings_in(some, 1) for some in values), array.shown_by(row)

    holds = list(map(held_by, rows))
    seen = set[Meeting]().union(*(part for row in given for part in held_by(row)))

    def rank(number: int) -> tuple[int, ...]:
        return *(-len(part - seen) for part in holds[number]), number

    # A row's rank can only get worse, so only the one at the top needs to be ranked again.
    waiting, ordered = sorted(map(rank, range(len(rows)))), list[Row]()
    while waiting:
        *_, number = last = heapq.heappop(waiting)
        if (now := rank(number)) != last:
            heapq.heappush(waiting, now)
        elif now[-2]:
            ordered.append(rows[number])
            seen.update(*holds[number])
    return ordered
