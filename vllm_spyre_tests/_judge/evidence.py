"""What every check is given, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_spyre_tests._base.terms import Observation, Reading
from vllm_spyre_tests._records.expected import Expected, ExpectedToken, Vocabulary
from vllm_spyre_tests._records.findings import Finding
from vllm_spyre_tests._records.recordings import Claims
from vllm_spyre_tests._records.requests import CAPABILITY_OF, Request
from vllm_spyre_tests._records.traits import Trait
from vllm_spyre_tests._records.transcripts import Output, Transcript
from vllm_spyre_tests._records.verdicts import Limits

MASKED = -9999.0
"""A server reports no logprob below this."""


@dataclass(frozen=True, kw_only=True)
class TokenStep:
    """One generated token, with the engine's numbers and the reference's."""

    position: int
    token: int
    reported: dict[int, float]
    """Empty unless the engine's logprobs are raw ones."""
    expected: ExpectedToken
    noise_factor: float
    """How much noisier than a typical token this one is, and at least 1."""
    bound: float
    """How far a logprob that the engine did not report may be from the reference's."""
    lone_bound: float
    """How far the worst of all the logprobs may be."""
    normaliser_bound: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Answer:
    """An output that is fit to compare. Under `liveness_only` nothing is expected of it."""

    request: Request
    output: Output
    expected: Expected | None = None
    steps: Sequence[TokenStep] = ()
    noise_factor: float = 1.0
    """That of a pooled result."""

    @property
    def top_count(self) -> int:
        """How many of its likeliest tokens the engine must list. Chat may swap the last one out."""
        count = self.request.logprobs or 0
        return max(count - 1, 0) if self.request.messages else count


def prompt_as_answer(request: Request, output: Output) -> tuple[Request, Output]:
    """A prompt that came with logprobs, as the answer to its own first token."""
    assert output.prompt_logprobs
    weights = request.given(Trait.WEIGHTS)
    start = Request(request.prompt[:1], logprobs=request.prompt_logprobs, **weights)
    return start, output.but(tokens=request.prompt[1:], logprobs=output.prompt_logprobs[1:])


def undeclared_weights(request: Request, claims: Claims) -> list[str]:
    """Name the request's fields that change the weights in a way that the backend does not claim."""
    fields = request.given(Trait.WEIGHTS)
    return [name for name in fields if CAPABILITY_OF[name] not in claims.capabilities]


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """All that is known about one transcript."""

    transcript: Transcript
    claims: Claims
    limits: Limits
    vocabulary: Vocabulary
    answers: Sequence[Answer]
    prompts: Sequence[Answer] = ()
    """Each prompt that came with logprobs, as the answer to its own first token."""
    of_prompts: bool = False
    """`answers` holds those."""
    decode: Callable[[Sequence[int]], str]

    def blind_to(self, *observers: Observation) -> "Result | None":
        """The answer of a check that needs these, if one of them could not read the engine."""
        reasons = self.transcript.unreadable
        return next(
            (Result(reason=reasons[n], unreadable=n) for n in observers if n in reasons), None
        )

    def explain(self, answer: Answer, step: TokenStep, pick: int) -> str:
        """The lines under a finding about one token. `pick` is the reference's."""
        if self.of_prompts:
            return ""
        lines = [""]
        for who, token in (("engine", step.token), ("reference", pick)):
            got = f"{step.reported[token]:.6f}" if token in step.reported else "not reported"
            lines.append(
                f"  {who + ' token:':17}{token} {self.decode([token])!r}, engine logprob {got}, "
                f"reference logprob {step.expected.logprobs[token]:.6f}"
            )
        if answer.request.settings:
            lines.append(f"  settings: {str(answer.request.settings)[:300]}")
        text = "".join(earlier.expected.piece for earlier in answer.steps[: step.position])
        return "\n".join([*lines, f"  text so far: {text[-300:]!r}"])


@dataclass
class Result:
    """What a check found. With no finding and no token that could have failed, it cannot tell."""

    tokens: int = 0
    findings: list[Finding] = field(default_factory=list)
    shares: dict[tuple[int, int] | None, float] = field(default_factory=dict)
    """How much of a limit each output took up, by request and sample. None is all together."""
    reason: str = ""
    """Why it cannot tell, if there is more to say than that."""
    ignored: tuple[str, ...] = ()
    """The features that the engine took, and did not act on."""
    unreadable: Reading | None = None
    """What it could not read, if that is why it cannot tell. The run then exits with 5."""
    of_prompts: bool = False
    """The answers that it looks at are prompts."""

    def fail(
        self, output: Output | None, code: str, text: str, position: int | None = None, **more: Any
    ) -> None:
        """Add a finding, about one output and perhaps one of its tokens, or about all of them."""
        code = "logprob.prompt" if self.of_prompts else code
        if not output:
            self.findings.append(Finding(code=code, message=text, **more))
            return
        where = f"request {output.request}"
        if output.sample:
            where += f", sample {output.sample}"
        if position is not None and self.of_prompts:
            where += f", prompt token {position + 1}"
            more["prompt_position"], position = position + 1, None
        elif position is not None:
            where += f", token {position}"
        more |= {"request": output.request, "sample": output.sample, "position": position}
        self.findings.append(Finding(code=code, message=f"{where}: {text}", **more))

    def over(self, output: Output | None, value: float, limit: float | None) -> bool:
        """Whether the value breaks the limit, if there is one. NaN does."""
        if not limit:
            return False
        key = (output.request, output.sample) if output else None
        self.shares[key] = max(self.shares.get(key, 0.0), value / limit)
        return not value <= limit


CheckFunction = Callable[[Evidence], Result | None]
