"""Reduce a failing scenario (a list of requests) to the fewest requests, tokens and settings.

Every candidate runs on a fresh engine, so what is left fails by itself. A candidate replaces the
current scenario if it gives a finding of the same family. A finding is one thing that the judge
found wrong, and a family has the kinds of finding that one fault may show as. A request's phase
starts when all requests of earlier phases have ended.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from vllm_spyre_tests._base.log import log
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.findings import family_of
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.scenarios import one_after_another
from vllm_spyre_tests._records.verdicts import Judgement

_TIME_LIMIT_SECONDS = 240
_UNSEEDED_REPEATS = 3
"""A candidate of up to 4 requests that samples without a seed must fail this often in a row."""
Requests = list[Request]
Rerun = Callable[[Sequence[Request]], Judgement]
"""Such a function runs a scenario on a fresh engine, and judges it."""


def _family(judgement: Judgement) -> str:
    return family_of(judgement.findings[0].kind)


def describe_isolation(requests: Sequence[Request]) -> str:
    """Say which other requests a failure needs, given the fewest requests that went wrong."""
    if len({request.phase for request in requests}) > 1:
        return "on a fresh engine: wrong only after an earlier request"
    if len(requests) > 1:
        return "on a fresh engine: wrong only in this batch"
    return "on a fresh engine: wrong even with no other request"


def _describe_counts(requests: Sequence[Request]) -> str:
    tokens = sum(len(request.prompt) + request.max_tokens for request in requests)
    return f"{len(requests)} request(s) and {tokens} tokens"


def describe_size(requests: Sequence[Request]) -> str:
    settings = [f"{name}={value!r:.40}" for r in requests for name, value in r.settings.items()]
    given = f", with {', '.join(dict.fromkeys(settings))}" if settings else ""
    return f"its smallest case has {_describe_counts(requests)}{given}"


def has_only_token_ids(request: Request) -> bool:
    """Return True if the engine is sent only the prompt's token ids, so that they can be cut."""
    return not (request.text or request.messages or request.images)


def with_max_tokens(request: Request, count: int) -> Request:
    count = min(count, request.max_tokens)
    return request.but(max_tokens=count, min_tokens=min(request.min_tokens, count))


class Shrinker:
    """This class tries smaller and smaller versions of one failing scenario."""

    def __init__(self, rerun: Rerun, spec: EngineSpec) -> None:
        self._rerun, self._spec = rerun, spec
        self._shapes = spec.setup.shapes
        self._deadline = time.monotonic() + _TIME_LIMIT_SECONDS
        self._tried: set[str] = set()

    def shrink(
        self, judgement: Judgement, history: Sequence[Sequence[Request]]
    ) -> Judgement | None:
        """Return the smallest failure, or None if the scenario does not fail again.

        `history` has the scenarios that the engine ran, in order, which the failure may need.
        """
        transcript = self._best = judgement.transcript
        self._judgement = judgement
        earlier = [scenario for scenario in history if tuple(scenario) != transcript.requests]
        # Try it alone, then after the last 1, the last 4 and all of the earlier scenarios.
        history_lengths = sorted({0, *(min(count, len(earlier)) for count in (1, 4, len(earlier)))})
        if not any(
            self._accepts(
                one_after_another([*earlier[len(earlier) - count :], transcript.requests])
            )
            for count in history_lengths
        ):
            return None
        passes = (
            self._cut_short,
            self._keep_a_pair,
            self._fill_slots_and_context,
            self._drop_requests,
            self._close_gaps,
            self._merge_waits,
            self._simplify,
            self._trim,
        )
        while time.monotonic() < self._deadline:
            before = self._best
            for candidates in passes:
                while any(map(self._accepts, candidates(list(self._best.requests)))):
                    pass
            log.info(f"down to {_describe_counts(self._best.requests)}")
            if self._best is before:
                break
        self._bisect_prompt_lengths()
        return self._judgement

    def _bisect_prompt_lengths(self) -> None:
        """Find each prompt's exact failing length. Trimming stops up to a block above it."""
        for index in range(len(self._best.requests)):
            good = 0
            while (bad := len((requests := list(self._best.requests))[index].prompt)) > good + 1:
                request, middle = requests[index], (good + bad) // 2
                requests[index] = request.but(prompt=request.prompt[:middle])
                if not (has_only_token_ids(request) and self._accepts(requests)):
                    good = middle

    def _accepts(self, candidate: Requests) -> bool:
        """Run a new candidate. If it fails in the same way, keep it and return True."""
        candidate = one_after_another([candidate])
        key = "".join(request.model_dump_json() for request in candidate)
        if (
            not candidate
            or key in self._tried
            or (self._tried and time.monotonic() > self._deadline)  # the first try always runs
        ):
            return False
        self._tried.add(key)
        # A scenario that was shrunk until it fails only by luck would not replay.
        is_unseeded = any(request.is_unseeded for request in candidate)
        for _ in range(_UNSEEDED_REPEATS if is_unseeded and len(candidate) <= 4 else 1):
            judgement = self._rerun(candidate)
            if not judgement.findings or _family(judgement) != _family(self._judgement):
                return False
        self._best, self._judgement = judgement.transcript, judgement
        return True

    def _cut_short(self, requests: Requests) -> Iterator[Requests]:
        """Try the wrong request alone, and then drop all that came after the first wrong token."""
        first = self._judgement.findings[0]
        if first.request is None:
            return
        yield [requests[first.request].without("arrives_at", "aborted_at")]
        steps = self._best[first.request].token_steps
        if first.position is not None and first.position < len(steps):
            counts = [
                sum(step <= steps[first.position] for step in self._best[index].token_steps)
                for index in range(len(requests))
            ]
            yield [
                with_max_tokens(r, max(1, count)) for r, count in zip(requests, counts, strict=True)
            ]

    def _keep_a_pair(self, requests: Requests) -> Iterator[Requests]:
        """Try the wrong request after a single other one, which may have left something behind.

        The other request runs alone, and only as far as it got before. Up to four are tried:
        aborted ones first, then the latest.
        """
        wrong = self._judgement.findings[0].request
        if wrong is None or len(requests) < 3:
            return
        victim = requests[wrong].without("arrives_at", "aborted_at")
        earlier = [
            index for index, r in enumerate(requests) if r.phase <= victim.phase and index != wrong
        ]
        for index in sorted(earlier, key=lambda n: (self._best[n].aborted is None, -n))[:4]:
            output = self._best[index]
            steps = (
                None
                if output.aborted is None
                else len({*output.prefill_steps, *output.token_steps})
            )
            yield [
                requests[index].but(phase=0, arrives_at=0, aborted_at=steps),
                victim.but(phase=1),
            ]

    def _fill_slots_and_context(self, requests: Requests) -> Iterator[Requests]:
        """Try three requests in turn, each with the longest prompt and `max_num_seqs` samples, in
        case the many original requests slowly used something up.
        """
        if len(requests) <= 3 or _family(self._judgement) not in ("crash", "hang", "refusal"):
            return
        spec = self._spec
        tokens = min(self._shapes.block, spec.room(1))
        length = spec.longest_prompt(tokens)
        used = itertools.cycle(token for request in requests for token in request.prompt)
        prompt_tokens = list(itertools.islice(used, length + 2))
        steps_to_prefill_all = 2 * spec.slots * math.ceil(length / self._shapes.chunk)
        every_slot: dict[str, Any] = {"n": spec.slots, "temperature": 1.0, "seed": 0}
        for aborted_at in (steps_to_prefill_all, None):
            yield [
                Request(
                    prompt_tokens[n : n + length],
                    max_tokens=tokens,
                    phase=n,
                    aborted_at=aborted_at,
                    **every_slot,
                )
                for n in range(3)
            ]

    def _drop_requests(self, requests: Requests) -> Iterator[Requests]:
        size = len(requests) // 2
        while size:
            for start in range(0, len(requests), size):
                yield requests[:start] + requests[start + size :]
            size //= 2

    def _close_gaps(self, requests: Requests) -> Iterator[Requests]:
        """Drop a request whose prefill held the others up, and move later events up to match."""
        for index, dropped in enumerate(requests if len(requests) > 2 else ()):
            saved = len(self._best[index].prefill_steps)
            yield [
                _moved_earlier(request, saved) if request.phase == dropped.phase else request
                for request in requests[:index] + requests[index + 1 :]
            ]

    def _merge_waits(self, requests: Requests) -> Iterator[Requests]:
        """A request may be there only to delay another. Set each `arrives_at` to the step at which
        its prefill began, and drop one.
        """
        if len(requests) > 2 and len({request.phase for request in requests}) == 1:
            starts = [
                (*self._best[n].prefill_steps, r.arrives_at)[0] for n, r in enumerate(requests)
            ]
            timed = [
                r.but(arrives_at=start, aborted_at=r.aborted_at and max(r.aborted_at, start))
                for r, start in zip(requests, starts, strict=True)
            ]
            yield from (timed[:n] + timed[n + 1 :] for n in range(len(timed)))

    def _simplify(self, requests: Requests) -> Iterator[Requests]:
        """Reset a request's optional fields: all at once, then its sampling settings, then each."""
        for index, request in enumerate(requests):
            names = [
                name for name in request.compact() if name not in ("prompt", "max_tokens", "phase")
            ]
            groups = [
                names,
                [n for n in names if n in request.settings],
                *([name] for name in names),
            ]
            for group in groups:
                # Without its seed a sampled request would fail only by chance.
                if group and ("seed" not in group or "temperature" in group):
                    with contextlib.suppress(ValidationError):
                        yield [*requests[:index], request.without(*group), *requests[index + 1 :]]

    def _trim(self, requests: Requests) -> Iterator[Requests]:
        for index, request in enumerate(requests):
            for smaller in self._smaller(request):
                yield [*requests[:index], smaller, *requests[index + 1 :]]

    def _smaller(self, request: Request) -> Iterator[Request]:
        length, block = len(request.prompt), self._shapes.block
        for count in (1, 2, request.max_tokens // 2):
            if 0 < count < request.max_tokens:
                yield with_max_tokens(request, count)
        for count in (1, 2, length // 2, length - self._shapes.chunk, length - block):
            if 0 < count < length and has_only_token_ids(request):
                yield request.but(prompt=request.prompt[:count])
        for feature in FEATURES:
            yield from (request.but(**changes) for changes in feature.simplifications(request))


def _moved_earlier(request: Request, steps: int) -> Request:
    aborted_at = request.aborted_at and max(0, request.aborted_at - steps)
    return request.but(arrives_at=max(0, request.arrives_at - steps), aborted_at=aborted_at)
