"""Builds the facts that a known failure's `when` condition reads.

A moment is one request at one of its tokens, with the engine and the requests around it. A phase is
a group of requests that all end before the next group is sent.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._base.terms import Shapes
from vllm_spyre_tests._records import conditions
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import EngineFacts, Output, Transcript

Moment = Mapping[str, Any]
_LONGEST_DRAFT = 8
"""The longest speculative draft that is assumed where the steps are not known."""


def engine_facts(shapes: Shapes, facts: EngineFacts) -> SimpleNamespace:
    """Return what a condition reads as `engine`: its sizes, and what it says about itself."""
    source = {
        name: shapes if name in conditions.SIZES else facts for name in conditions.ENGINE_FACTS
    }
    return SimpleNamespace(**{name: getattr(owner, name) for name, owner in source.items()})


def request_facts(request: Request, output: Output, block: int) -> SimpleNamespace:
    """Return what a condition reads as `request`: one sample of a request, as plain values."""
    fields = {name: getattr(request, name) for name in Request.model_fields}
    fields |= {name: v.model_dump_json() for name, v in fields.items() if isinstance(v, Record)}
    return SimpleNamespace(
        **fields
        | {
            "images": len(request.images),
            "constraint": bool(request.constraint),
            "index": output.request,
            "given": frozenset(request.compact()),
            "blocks": request.n * math.ceil((len(request.prompt) + request.max_tokens) / block),
            "tokens": output.tokens,
            "cached_tokens": output.cached_tokens,
            "chunks": len(output.prefill_steps),
        }
    )


class _LazyFacts(Mapping[str, Any]):
    """A mapping that computes each fact when it is first read.

    Most conditions read few facts, and a scenario may have thousands of requests.
    """

    def __init__(self, **facts: Callable[[], Any]) -> None:
        self._facts = facts
        self.read: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self.read:
            self.read[name] = self._facts[name]()
        return self.read[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._facts)

    def __len__(self) -> int:
        return len(self._facts)


@dataclass(frozen=True, kw_only=True)
class RequestContext:
    """A request and the requests around it, as far as they are known without the engine's steps."""

    request: SimpleNamespace
    engine: SimpleNamespace
    used: frozenset[str]
    """`_records/conditions.py` describes this and the other facts."""
    role: str = "scenario"
    others: Callable[[], list[SimpleNamespace]]
    earlier: Callable[[], list[SimpleNamespace]]

    def at_worst(self, position: int) -> _LazyFacts:
        """Return this token's moment, assuming that every other request joined, ran and left."""
        return _LazyFacts(
            **self._common_facts(position),
            **dict.fromkeys(conditions.NEIGHBOURS, self.others),
            preempted=lambda: bool(self.engine.pool and self.others()),
            draft=lambda: min(position, _LONGEST_DRAFT) if self.engine.speculates else 0,
        )

    def could_satisfy(self, when: str) -> bool:
        """Return whether the condition could hold at any of the request's tokens."""
        for position in range(self.request.max_tokens):
            if conditions.evaluate(when, moment := self.at_worst(position)):
                return True
            if not moment.read.keys() & {"position", "draft"}:
                break
        return False

    def _common_facts(self, position: int) -> dict[str, Callable[[], Any]]:
        return {
            "request": lambda: self.request,
            "position": lambda: position,
            "engine": lambda: self.engine,
            "used": lambda: self.used,
            "role": lambda: self.role,
            "earlier": self.earlier,
        }

    def at(self, position: int, **step_facts: Callable[[], Any]) -> Moment:
        return _LazyFacts(**self._common_facts(position), others=self.others, **step_facts)


class History:
    """All the requests that one test ran, in order."""

    def __init__(self, transcripts: Sequence[Transcript], engine: SimpleNamespace) -> None:
        self._engine = engine
        self.views: list[SimpleNamespace] = []
        """A view is one sample of a request, as `request_facts` gives it."""
        self._phases: dict[tuple[int, int], list[tuple[Output, SimpleNamespace]]] = defaultdict(
            list
        )
        self._starts: dict[tuple[int, int], int] = {}
        """How many views come before each phase of each transcript."""
        self._views: dict[tuple[int, int, int], SimpleNamespace] = {}
        for transcript in transcripts:
            for output in outputs_of(transcript):
                request = transcript.requests[output.request]
                view = self._views[id(transcript), output.request, output.sample] = request_facts(
                    request, output, engine.block
                )
                self._starts.setdefault((id(transcript), request.phase), len(self.views))
                self._phases[id(transcript), request.phase].append((output, view))
                self.views.append(view)
        self._used = frozenset().union(*(view.given for view in self.views))

    def context_of(self, transcript: Transcript, output: Output) -> RequestContext:
        """Return this output's request, with the requests around it."""
        own_view = self._views[id(transcript), output.request, output.sample]
        phase = self._phases[id(transcript), own_view.phase]

        def earlier() -> list[SimpleNamespace]:
            began = _first_step(output)
            before = [v for o, v in phase if v is not own_view and not _first_step(o) > began]
            return [*self.views[: self._starts[id(transcript), own_view.phase]], *before]

        return RequestContext(
            request=own_view,
            engine=self._engine,
            used=self._used,
            role=transcript.role,
            others=lambda: [view for _, view in phase if view is not own_view],
            earlier=earlier,
        )

    def moment(self, transcript: Transcript, output: Output, position: int) -> Moment:
        """Return the facts at one token. Over HTTP there are no steps, so the worst is assumed."""
        context, step = self.context_of(transcript, output), output.step_of(position)
        if step is None:
            return context.at_worst(position)
        first = output.token_steps.index(step)  # with speculation, a step gives several tokens
        # This is the last earlier step that gave a token, or else the one before the prefill.
        since = output.token_steps[first - 1] if first else min((*output.prefill_steps, step)) - 1
        phase = self._phases[id(transcript), context.request.phase]

        def others_where(test: Callable[[Output], bool]) -> Callable[[], list[SimpleNamespace]]:
            return lambda: [v for o, v in phase if v is not context.request and test(o)]

        own_steps = {step} if position else {step, *output.prefill_steps}
        return context.at(
            position,
            batch=others_where(
                lambda o: not own_steps.isdisjoint((*o.token_steps, *o.prefill_steps))
            ),
            joined=others_where(lambda o: since < _first_step(o) <= step),
            left=others_where(lambda o: since < _end(o) <= step),
            gone=others_where(lambda o: _end(o) <= step),
            preempted=lambda: any(
                output.request in s.preempted for s in transcript.steps if s.number <= step
            ),
            draft=lambda: position - first if output.drafts.get(first) == position - first else 0,
        )


def outputs_of(transcript: Transcript) -> list[Output]:
    """Return the outputs in order of phase.

    A request of which nothing came back, as after a crash, gets an empty output.
    """
    outputs = [o for o in transcript.outputs if 0 <= o.request < len(transcript.requests)]
    lost = set(range(len(transcript.requests))) - {output.request for output in outputs}
    outputs += [Output(request=index) for index in sorted(lost)]
    return sorted(outputs, key=lambda output: transcript.requests[output.request].phase)


def _first_step(output: Output) -> float:
    """Return the step of the first token, or NaN, for which every comparison is false."""
    return output.token_steps[0] if output.token_steps else math.nan


def _end(output: Output) -> float:
    """Return the first step that the output no longer took part in, or NaN if it got no token."""
    if not output.token_steps:
        return math.nan
    return output.token_steps[-1] + 1 if output.aborted is None else output.aborted
