"""The check `directions` finds a model part whose output is too large or too small, even by less
than the rounding noise.

Scaling one module of the reference, Hugging Face's model, moves the logits in a direction that is
the module's own. Rounding errors follow no such direction, while a fault follows the direction of
the part that it is in. The kit has a direction for each module with weights, for each attention
head, and for each module in all layers at once. It finds them by the model's structure. For a
pooling model they move the embedding or the score.

**What is gathered.** The check applies to every engine that does not compute in float32. It takes
the calibration's requests, which measure the engine's noise, and then the requests of the engine's
tests as they pass, so a failure may rest on the tokens of earlier tests. Requests with an adapter,
a grammar or beams are left out, as are repeated prompts and tests with a known failure of
arithmetic. It stops at 160 requests. For a model of over 500 MB it stops at 4,096 positions, and
takes no sequence of over 256 tokens.

**The limit.** An error is the engine's number minus the reference's. A direction fails if it
explains 2% of the errors' sum of squares, and its scale (by how much the part acts too large or too
small) exceeds the limit by 5 standard errors, or more with few requests. The limit is 2 to 4 units
in the number format's last place, growing with the engine's noise, and FP8 counts as 6 fraction
bits. The limit doubles where all layers or the logits shrink, as they do when kernels truncate. For
a single attention head, whose error no other head averages out, it is 2 to 6 times as large, again
growing with the noise. With vLLM's truncating kernels for AVX2, one head of SmolLM2 acts as if it
were 20% too small in bfloat16. A direction within its limit is subtracted from the errors before
the next is looked for.

**The location.** A part is named if it explains 6% of the errors, and clearly more than any other.
For a scale of over 25% it must explain half of them, and one of over 120% names nothing. If several
layers fit alike, the finding lists them and names none. A norm and the part that it feeds look much
alike, so a norm is named only if it alone explains nearly all of the error. The same method locates
any other failure of arithmetic that a comparison of each part's hidden states did not locate, also
in float32.

**The cost.** Each request takes one forward pass and two backward passes, which give its error
along every direction at once. Only if some direction stands out does the reference compute a few of
them exactly, with a forward pass for each. Those directions do not depend on the engine, and are
cached.
"""

import math
import zlib
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from vllm_spyre_tests._base.terms import Precision
from vllm_spyre_tests._judge import regression
from vllm_spyre_tests._judge.evidence import MASKED, Answer
from vllm_spyre_tests._judge.limits import ulp_error
from vllm_spyre_tests._judge.regression import Array, Estimate, Explanation, Table
from vllm_spyre_tests._records.directions import LOGITS_PER_TOKEN, Direction, Ids
from vllm_spyre_tests._records.expected import Query
from vllm_spyre_tests._records.locations import Location
from vllm_spyre_tests._records.traits import Trait
from vllm_spyre_tests._records.verdicts import Limits

_MAX_REQUESTS, _MIN_REQUESTS = 160, 12
_LARGE_MODEL_BYTES = 500_000_000
_LARGE_MODEL_MAX_POSITIONS = 4096
_MAX_LENGTH, _LARGE_MODEL_MAX_LENGTH = 1024, 256
_MAX_ULPS = 3.0
_MAX_SEARCHES = 3
"""This many failures of one engine get a search for their part, which may take many passes."""
_TO_SUSPECT, _TO_LOCATE = 4, 14
"""The `count` for `_top_directions`, first to test for a fault, and then to locate it."""
_PARTS_IN_FULL = 3
"""To locate a fault, this many top parts also get all their directions, except those of heads."""


class Derivatives(Protocol):
    """The reference. `effects` gives the change of the logits per unit of each direction's scale,
    and `project` gives each vector's dot product with the effect of every direction.
    """

    size: int
    """The model's size in bytes, as float32."""

    @property
    def directions(self) -> Sequence[Direction]: ...
    def project(self, query: Query, ids: Ids, vectors: Sequence[Any]) -> list[list[float]]: ...
    def effects(
        self, queries: Sequence[Query], ids: Sequence[Ids], directions: Sequence[Direction]
    ) -> list[list[list[float]]]: ...


@dataclass(frozen=True, eq=False)
class Sample:
    """One output's errors, with a row for each token, or one row for a pooling model's result."""

    query: Query
    ids: Ids
    errors: Array
    is_reported: Array
    """An array with 1 where the engine reported a number, and 0 elsewhere."""

    @property
    def positions(self) -> int:
        request = self.query.request
        return len(request.prompt) + len(request.encoder_prompt or ()) + len(self.query.tokens)

    @property
    def row_errors(self) -> Array:
        """The root mean square of each row's errors."""
        squares: Array = np.square(self.centred(self.errors)).sum(1)
        return np.asarray(np.sqrt(squares / self.is_reported.sum(1).clip(1)))

    def centred(self, values: Array) -> Array:
        """Subtract each row's mean, since a token's logprobs share the normaliser's error."""
        values = values.reshape(self.errors.shape) * self.is_reported
        if self.ids is None:
            return values
        mean: Array = values.sum(1, keepdims=True) / self.is_reported.sum(1, keepdims=True).clip(1)
        return (values - mean) * self.is_reported

    def weighted(self, values: Array, noise: float) -> Array:
        """Centre and scale the values, so that a token noisier than `noise` counts for less."""
        return np.asarray(self.centred(values) / self.row_errors.clip(noise)[:, None])


@dataclass(frozen=True)
class DirectionsResult:
    """The outcome of comparing some requests' errors with the direction of each part of the model."""

    tokens: int
    share: float = 0.0
    """How much of its limit the strongest direction takes up. Above 1 it is a fault."""
    text: str = ""
    location: Location | None = None
    smallest_fault: float | None = None
    """The smallest fault in a typical layer's part that these samples would show."""


@dataclass
class ErrorPool:
    """The samples of one engine's tests so far. This has nothing to do with the KV cache's pool."""

    samples: dict[str, Sample] = field(default_factory=dict)
    """The samples by request, since a prompt that comes again is no new evidence."""
    tests: int = 0
    results: dict[str, DirectionsResult | None] = field(default_factory=dict)
    """The result of each test, kept so that judging a test again gives the same one."""
    faults: list[DirectionsResult] = field(default_factory=list)
    searches: int = 0
    latest: DirectionsResult | None = None
    products: dict[Sample, Array] = field(default_factory=dict)
    """A cache of `Directions._products` for the pool's samples."""

    @property
    def located(self) -> DirectionsResult | None:
        return next((result for result in self.faults if result.location), None)


ErrorPools = MutableMapping[str, ErrorPool]
"""Each engine's pool, by `Recording.engine`."""


class Directions:
    """The check of directions, for one test on one engine."""

    def __init__(
        self, pool: ErrorPool, reference: Derivatives, precision: Precision, limits: Limits
    ) -> None:
        self._pool, self._reference = pool, reference
        grown_with_noise = ulp_error(precision, limits.noise_ratio or 1, _MAX_ULPS)
        self._base_limit = grown_with_noise + ulp_error(precision, 1, 1)  # plus one ULP
        self._head_limit = 2 * self._base_limit * grown_with_noise / ulp_error(precision, 1, 1)
        self._is_large = reference.size > _LARGE_MODEL_BYTES

    def check(self, test: str, samples: Callable[[], Iterable[Sample]]) -> DirectionsResult | None:
        """Add a test that has passed the other checks, and analyse the whole pool."""
        pool = self._pool
        if test not in pool.results and not pool.located and len(pool.faults) < _MAX_SEARCHES:
            before = len(pool.samples)
            self._fill(pool.samples, samples())
            if len(pool.samples) > before:
                pool.tests += 1
            if len(pool.samples) > max(before, _MIN_REQUESTS - 1):
                pool.results[test] = result = self._analyse([*pool.samples.values()], pool.tests)
                pool.faults += [result] if result.share > 1 else []
                pool.latest = None if pool.faults else result
        return pool.results.setdefault(test, pool.latest)

    def locate(self, test: str, samples: Callable[[], Iterable[Sample]]) -> DirectionsResult | None:
        """Locate the fault of a test that another check failed, without keeping its samples."""
        pool = self._pool
        if test not in pool.results and pool.searches < _MAX_SEARCHES:
            kept: dict[str, Sample] = {}
            self._fill(kept, samples())
            pool.searches += 1
            result = self._analyse([*kept.values()], 1) if kept else None
            pool.results[test] = result if result and result.share > 1 else None
        return pool.results.get(test)

    def _fill(self, kept: dict[str, Sample], samples: Iterable[Sample]) -> None:
        """Add new samples to `kept`, within the caps on requests, positions and length."""
        longest = _LARGE_MODEL_MAX_LENGTH if self._is_large else _MAX_LENGTH
        room = _LARGE_MODEL_MAX_POSITIONS if self._is_large else math.inf
        room -= sum(sample.positions for sample in kept.values())
        for sample in samples if len(kept) < _MAX_REQUESTS else ():
            key = sample.query.request.model_dump_json()
            if (
                key not in kept
                and sample.positions <= min(longest, room)
                and len(kept) < _MAX_REQUESTS
            ):
                kept[key], room = sample, room - sample.positions

    def _limit(self, direction: Direction, scale: float) -> float:
        if direction.head is not None:
            return self._head_limit
        truncates = direction.layer is None and direction.part != "norm" and scale < 0
        return self._base_limit * (2 if truncates else 1)

    def _analyse(self, samples: Sequence[Sample], tests: int) -> DirectionsResult:
        """Test a few directions for a possible fault, and then more to confirm and locate it."""
        tokens = sum(int(sample.is_reported.any(1).sum()) for sample in samples)
        ranked, smallest = self._screen(samples)
        if not ranked:
            return DirectionsResult(tokens, smallest_fault=smallest)
        places = [
            *dict.fromkeys(direction.place for direction in ranked if direction.layer is not None)
        ]
        in_full = [d for d in ranked if d.place in places[:_PARTS_IN_FULL] and d.head is None]
        for directions in (
            _top_directions(ranked, _TO_SUSPECT),
            [*_top_directions(ranked, _TO_LOCATE), *in_full],
        ):
            table = self._table(samples, [*dict.fromkeys(directions)])
            found = regression.estimates(table, self._limit)
            share = max((abs(estimate.scale) / estimate.limit for estimate in found), default=0.0)
            if share <= 1:
                return DirectionsResult(tokens, share, smallest_fault=smallest)
        text, location = describe_explanation(found[-1], regression.best_explanations(table), table)
        unit = "tokens" if samples[0].ids else "results"
        basis = f"{tokens} {unit}" + (f" of {tests} tests" if tests > 1 else "")
        return DirectionsResult(tokens, share, f"over {basis}, {text}", location)

    def _screen(self, samples: Sequence[Sample]) -> tuple[list[Direction], float]:
        """Rank all directions, likeliest fault first, or return none if none may be over its limit.

        Also return the smallest fault in a typical layer's part that these samples would show.
        """
        directions = self._reference.directions
        noise = self._noise(samples)
        # Both have a row for each request, and a column for each direction.
        dot_errors, dot_signs = np.stack([self._products(sample, noise) for sample in samples], 1)
        squared_norms = np.square(dot_signs).sum(0).clip(1e-30)
        total = sum(np.square(sample.weighted(sample.errors, noise)).sum() for sample in samples)
        # Fit each direction alone by least squares.
        scales, explained = (
            dot_errors.sum(0) / squared_norms,
            dot_errors.sum(0) ** 2 / squared_norms / max(total, 1e-30),
        )
        limits = np.array([*map(self._limit, directions, scales)])
        votes = dot_errors / np.sqrt([sample.is_reported.sum() for sample in samples])[:, None]
        cap = np.quantile(np.abs(votes), 0.75, axis=0)
        # Without the clip, a few long requests would outvote all the others.
        votes = votes.clip(-cap, cap)
        # This z-score says how consistently the requests' errors point the same way.
        agreement = np.abs(votes.sum(0)) / np.linalg.norm(votes, axis=0).clip(1e-30)
        margins = (
            regression.standard_errors(len(samples))
            * np.linalg.norm(dot_errors, axis=0)
            / squared_norms
        )
        detectable = np.maximum(
            self._base_limit + margins, np.sqrt(regression.MIN_SHARE * total / squared_norms)
        )
        is_typical = [
            d.layer is not None and d.head is None and d.part != "norm" for d in directions
        ]
        of_typical = detectable[is_typical & (squared_norms > 1e-20)]
        smallest = float(np.median(of_typical)) if of_typical.size else 0.0
        # One random vector for each request gives only rough norms, so these bounds are lax.
        stands_out = (np.abs(scales) > 0.6 * limits) & (explained > regression.MIN_SHARE / 2)
        if not (stands_out & (agreement > min(3.3, 0.65 * math.sqrt(len(samples))))).any():
            return [], smallest
        return [directions[number] for number in np.argsort(-explained * agreement**2)], smallest

    def _products(self, sample: Sample, noise: float) -> Array:
        """Return each direction's dot products with the sample's errors and with random signs.

        The square of the product with random signs estimates the direction's squared norm.
        """
        if (products := self._pool.products.get(sample)) is None:
            random = np.random.default_rng(zlib.crc32(sample.query.model_dump_json().encode()))
            signs = random.choice([-1.0, 1.0], sample.errors.shape)
            vectors = [sample.weighted(sample.errors, noise), signs]
            # The errors are weighted twice: once for themselves, and once for the direction.
            weighted = [sample.weighted(vector, noise).tolist() for vector in vectors]
            products = np.array(self._reference.project(sample.query, sample.ids, weighted))
        if sample in self._pool.samples.values():
            self._pool.products[sample] = products
        return products

    def _noise(self, samples: Sequence[Sample]) -> float:
        errors = np.concatenate(
            [sample.row_errors[sample.is_reported.any(1)] for sample in samples]
        )
        return max(float(np.median(errors)), 1e-7)

    def _table(self, samples: Sequence[Sample], directions: Sequence[Direction]) -> Table:
        noise, queries = self._noise(samples), [sample.query for sample in samples]
        effects = self._reference.effects(queries, [sample.ids for sample in samples], directions)

        def joined(values: Iterable[Array]) -> Array:
            pairs = zip(samples, values, strict=True)
            return np.concatenate(
                [s.weighted(array, noise)[s.is_reported > 0] for s, array in pairs]
            )

        counts = np.concatenate([sample.is_reported.sum(1) for sample in samples]).astype(int)
        per_request = [int(sample.is_reported.sum()) for sample in samples]
        return Table(
            directions=directions,
            errors=joined(sample.errors for sample in samples),
            effects=np.stack([joined(map(np.array, array)) for array in effects]),
            requests=np.repeat(np.arange(len(samples)), per_request),
            tokens=np.repeat(np.arange(np.count_nonzero(counts)), counts[counts > 0]),
        )


def sample_of(answer: Answer, query: Query) -> Sample | None:
    """Return the answer's errors, or None if this check cannot use them.

    `query` must hold only what the model reads.
    """
    request, output = answer.request, answer.output
    changes_the_model = request.given(Trait.WEIGHTS)
    if not answer.expected or changes_the_model or request.constraint or request.beam_search:
        return None
    if right := answer.expected.vector:
        if len(output.vector or ()) != len(right):
            return None
        errors = np.array([output.vector]) - np.array([right])
        return Sample(query, None, errors, np.ones_like(errors))
    ids = [step.expected.top(LOGITS_PER_TOKEN) for step in answer.steps]
    errors, is_reported = np.zeros((2, len(ids), min(map(len, ids), default=0)))
    for row, step in enumerate(answer.steps):
        # Leave out the last fifth of the top logprobs. A token near the cut is listed only if its
        # error lifts it, which would bias the errors.
        for column, token in enumerate(
            ids[row][: min(errors.shape[1], len(step.reported) * 4 // 5)]
        ):
            if step.reported.get(token, MASKED) > MASKED:
                errors[row, column] = step.reported[token] - step.expected.logprobs[token]
                is_reported[row, column] = 1
    is_reported[is_reported.sum(1) < 2] = 0  # centring would make a lone error zero
    is_usable = is_reported.any() and np.isfinite(errors).all()
    return (
        Sample(query, [row_ids[: errors.shape[1]] for row_ids in ids], errors, is_reported)
        if is_usable
        else None
    )


def _top_directions(ranked: Sequence[Direction], count: int) -> list[Direction]:
    """Return the first `count` directions within one layer, and as many of the others."""
    singles = [direction for direction in ranked if direction.layer is not None]
    return [
        *singles[:count],
        *[direction for direction in ranked if direction.layer is None][:count],
    ]


def describe_explanation(
    estimate: Estimate, fitting: Sequence[Explanation], table: Table
) -> tuple[str, Location | None]:
    """Return the finding's text, and the location if one part fits clearly best."""
    bound = f"Rounding and chance explain {estimate.limit:.1%}"
    if not fitting:
        lean = f"as if {estimate.direction} were {_off(estimate.scale)}"
        return (
            f"the errors lean one way, {lean}. {bound}. No part fits well enough to be named",
            None,
        )
    best, *others = fitting
    (first, scale), *more = best.scales.items()
    text = f"{first} acts as if it were {_off(scale)}"
    text += "".join(f", and {direction} as if {_off(amount)}" for direction, amount in more)
    if not more and first == estimate.direction and abs(scale) > estimate.limit > 0.0005:
        text += f". {bound}"
    rivals = [other.main for other in others]
    unexplained = best.left.sum()
    if first.part == "norm" and (more or unexplained > 0.25 * (table.errors @ table.errors)):
        return f"{text}. The part that this norm feeds could do the same, so none is named", None
    if first.part == "embedding" and not first.tower:
        return f"{text}. The inverse scale on what every layer adds could do the same", None
    if all(rival.part == "norm" and rival.layer == first.layer for rival in rivals):
        return text + "".join(
            f". {r.place.capitalize()} fits nearly as well" for r in rivals
        ), first.location
    places = ", ".join(rival.place for rival in rivals[:5])
    return f"{text}. The evidence also fits {places}, so no part is named", None


def _off(scale: float) -> str:
    return f"{abs(scale):.1%} too {'large' if scale > 0 else 'small'}"
