"""Steering keeps random workloads away from the known failures, so that they find new faults.

A known failure's `when` is the condition under which it shows. A condition is evaluated on views,
which are requests as plain values. Only requests of the same `phase` run together. A plain request
has no settings, and a workload is a random list of requests.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Iterator, Sequence
from types import SimpleNamespace

from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge.moments import RequestContext, engine_facts, request_facts
from vllm_spyre_tests._models import contents
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.conditions import CannotEvaluate, names_in
from vllm_spyre_tests._records.known_failures import KnownFailure
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import EngineFacts, Output

_PLAIN = Request((1, 1), max_tokens=2)
_REMEMBERED_REQUESTS = 12
"""Steering remembers this many requests of earlier workloads."""
_NEVER_DROPPED = {"prompt", "max_tokens", "phase", "n", "images", "messages"}
"""Steering never drops these fields from a request."""


class Steering:
    """This class changes a request as little as it can, so that it meets no `when`.

    The request runs alone, or loses the fields that the `when` names.
    """

    def __init__(self, spec: EngineSpec, known: Sequence[KnownFailure]) -> None:
        config = contents.config(spec.folder) if known and spec.starts else {}
        window = config.get("sliding_window")
        facts = EngineFacts(window=window if isinstance(window, int) else None)
        for feature in FEATURES:
            facts = facts.but(**feature.expected_facts(spec))
        self._engine = engine_facts(spec.setup.shapes, facts)
        self._earlier: deque[SimpleNamespace] = deque(maxlen=_REMEMBERED_REQUESTS)
        self._plain_view = self._view(_PLAIN, -1)
        # On a server, a request whose client has hung up may still run during the next phase.
        self._lingering = [self._plain_view] if spec.server else []
        whens = dict.fromkeys(filter(None, (failure.when for failure in known)))
        self._whens = [when for when in whens if not self._meets(when, [self._plain_view])]
        """These are the conditions to avoid. One that a plain request meets alone is unavoidable.
        """

    def steered(self, requests: Sequence[Request]) -> list[Request]:
        """Return the requests, changed to meet no condition. Leave out any that no change helps."""
        all_views = [self._view(request, index) for index, request in enumerate(requests)]
        suspects = self._conditions_met(all_views, self._whens)
        kept: list[Request] = []
        views: list[SimpleNamespace] = []
        for number, request in enumerate(requests):
            met = self._conditions_met([*views, self._view(request, len(kept))], suspects)
            for alternative in (
                _alternatives(request, met, own_phase=number + 1) if met else [request]
            ):
                view = self._view(alternative, len(kept))
                if not (met and self._conditions_met([*views, view], self._whens)):
                    kept.append(alternative)
                    views.append(view)
                    break
            suspects = self._whens if met else suspects  # A changed request may meet any `when`.
        self._earlier += views
        return kept

    def may_follow(self, request: Request, output: Output) -> bool:
        """Return True if a later prompt can continue this answer without meeting a condition."""
        turn = self._view(Request((*request.prompt, *output.tokens, 1), max_tokens=1), 0)
        before = request_facts(request, output, self._engine.block)
        return not any(self._meets(when, [turn], [before]) for when in self._whens)

    def _view(self, request: Request, index: int) -> SimpleNamespace:
        return request_facts(request, Output(request=index), self._engine.block)

    def _conditions_met(self, views: list[SimpleNamespace], whens: list[str]) -> list[str]:
        return [when for when in whens if self._meets(when, views, self._earlier)]

    def _meets(
        self, when: str, views: list[SimpleNamespace], earlier: Sequence[SimpleNamespace] = ()
    ) -> bool:
        """Return True if `when` could hold in the workload, or in a plain request after it."""
        # `given` names the fields that a request sets. The plain request is tried only if `when`
        # reads `earlier`.
        used = frozenset().union(*(view.given for view in (*views, *earlier)))
        for view in (*views, self._plain_view) if "earlier" in names_in(when) else views:
            context = RequestContext(
                request=view,
                engine=self._engine,
                used=used,
                role="workload",
                others=functools.partial(self._others, view, views),
                earlier=functools.partial(list, (*earlier, *views)),
            )
            with contextlib.suppress(CannotEvaluate):
                if context.could_satisfy(when):
                    return True
        return False

    def _others(
        self, subject: SimpleNamespace, views: list[SimpleNamespace]
    ) -> list[SimpleNamespace]:
        """Return the samples that may share a step with this one."""
        if subject is self._plain_view:
            return []
        others = [view for view in views if view.phase == subject.phase and view is not subject]
        return [*others, *[subject] * (subject.n - 1), *self._lingering]


def _alternatives(request: Request, met: list[str], own_phase: int) -> Iterator[Request]:
    """Yield the request in a phase of its own, then without each field that the conditions in
    `met` name, and then in its own phase without any of those fields.
    """
    named = {name for when in met for name in names_in(when)}
    fields = [name for name in request.compact() if name in named - _NEVER_DROPPED]
    alone = request.but(phase=own_phase, n=1)
    yield alone
    yield from (request.without(name) for name in reversed(fields))
    yield alone.without(*fields)
