"""Each token and its logprobs against the reference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_spyre_tests._data.expected import ExpectedToken, coarseness
from vllm_spyre_tests._data.scenarios import Request
from vllm_spyre_tests._data.verdicts import Limits
from vllm_spyre_tests._judge.shape import Problem

_FLOOR = -9999.0
"""The server reports no logprob below this."""


@dataclass(frozen=True)
class Step:
    """One generated token. `reported` is empty unless the engine's logprobs are raw ones."""

    request: Request
    token: int
    reported: dict[int, float]
    expected: ExpectedToken
    limits: Limits

    @property
    def logprob_error(self) -> float | None:
        return max(map(self._error_of, self.reported), default=None)

    @property
    def error(self) -> float | None:
        """The error that the headline limit applies to."""
        return self.logprob_error if self.limits.logprob else self._probability_error

    def problem(self) -> Problem | None:
        return self._wrong_value() or self._wrong_top() or self._wrong_token()

    def explain(self, text_so_far: str) -> str:
        expected = self.expected
        lines = []
        for who, token, name in (
            ("engine", self.token, expected.names[0]),
            ("reference", expected.pick, expected.names[1]),
        ):
            got = f"{self.reported[token]:.6f}" if token in self.reported else "not reported"
            lines.append(
                f"  {who + ' token:':17}{token} {name!r}, "
                f"engine logprob {got}, reference logprob {expected.logprobs[token]:.6f}"
            )
        if self.error is not None:
            lines.append(f"  error {self.error:.3g}, limit {self.limits.headline:.3g}")
        if settings := self.request.settings:
            lines.append(f"  settings: {str(settings)[:300]}")
        return "\n".join(["", *lines, f"  text so far: {text_so_far[-300:]!r}"])

    def _error_of(self, token: int) -> float:
        right = max(self.expected.logprobs[token], _FLOOR)
        return abs(max(self.reported[token], _FLOOR) - right) / self._scale(right)

    def _scale(self, logprob: float) -> float:
        return coarseness(logprob) if self.limits.relative else 1.0

    @property
    def _probability_error(self) -> float | None:
        if not self.reported:
            return None
        got = math.exp(min(self.reported[self.token], 1))
        return abs(got - math.exp(self.expected.logprobs[self.token]))

    def _wrong_value(self) -> Problem | None:
        limits = self.limits
        if limits.logprob and (self.logprob_error or 0) > limits.logprob:
            worst = max(self.reported, key=self._error_of)
            return "logprob", (
                f"the logprob of id {worst} is {self.reported[worst]:.6f}, "
                f"and the reference's is {self.expected.logprobs[worst]:.6f}"
            )
        if limits.probability and (error := self._probability_error or 0) > limits.probability:
            return "logprob", f"its probability is off by {error:.3g}, over {limits.probability:g}"
        return None

    def _wrong_top(self) -> Problem | None:
        if not (self.reported and self.limits.logprob and self.request.logprobs):
            return None
        right, count = self.expected.logprobs, self.request.logprobs
        if self.request.messages:  # chat lists the chosen token in place of the last
            count = max(count - (len(self.reported) == count), 1 if count > 1 else 0)
        ranked = sorted((right[token] for token in self.reported), reverse=True)
        for rank, token in enumerate(self.expected.top[:count]):
            if right[token] - ranked[rank] > 2 * self.limits.logprob * self._scale(right[token]):
                return (
                    "logprob",
                    f"the top {count} lack one of the reference's, {_top(self.expected.top)}",
                )
        return None

    def _wrong_token(self) -> Problem | None:
        request, expected = self.request, self.expected
        if request.constraint:
            return None
        if not request.changes_logits:
            if self.reported and self.reported[self.token] < max(self.reported.values()) - 1e-6:
                return "token", "greedy decoding passed over the engine's own likeliest token"
            if self.limits.probability and self.token in expected.top:
                best, own = (math.exp(expected.logprobs[t]) for t in (expected.pick, self.token))
                if best - own <= 2 * self.limits.probability:
                    return None
        if expected.accepted:
            return None
        return "token", "this is not a token that the request's settings pick"


def _top(tokens: Sequence[int]) -> str:
    return ", ".join(map(str, tokens[:5]))
