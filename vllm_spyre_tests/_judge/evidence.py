"""The `Evidence` that every check is given, and the `Result` that it returns.

The reference is Hugging Face's model, and a finding is one thing that a check found wrong.
"""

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
"""The lowest logprob that a server reports. It stands for a token that is masked out."""


@dataclass(frozen=True, kw_only=True)
class TokenStep:
    """One generated token, with the engine's numbers and the reference's."""

    position: int
    token: int
    reported: dict[int, float]
    """The engine's logprobs by id. This is empty unless they are raw, untouched by settings."""
    expected: ExpectedToken
    noise_factor: float
    """How many times the usual rounding error the judge allows for this token."""
    bound: float
    """How far a logprob that the engine did not report may be from the reference's."""
    worst_logprob_bound: float
    """How far the worst of all the token's logprobs may be from the reference's."""
    normaliser_bound: float
    """How far the engine's normaliser (a logit minus its logprob) may be from the reference's."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Answer:
    """A well-formed output, with its request and the reference's numbers for it."""

    request: Request
    output: Output
    expected: Expected | None = None
    """The reference's numbers. None if the output is not compared, as under `liveness_only`."""
    steps: Sequence[TokenStep] = ()
    noise_factor: float = 1.0
    """How much noisier than a typical one a pooling model's result is."""

    @property
    def top_count(self) -> int:
        """The number of top tokens that the engine must list. In a chat's `top_logprobs`, the
        generated token may take the place of the last one.
        """
        count = 0 if self.request.logprob_token_ids else self.request.logprobs or 0
        return max(count - 1, 0) if self.request.messages else count


def prompt_as_answer(request: Request, output: Output) -> tuple[Request, Output]:
    """Recast a prompt that came with logprobs as the output that follows its first token."""
    assert output.prompt_logprobs
    weight_fields = request.given(Trait.WEIGHTS)  # such as a LoRA adapter
    start = Request(request.prompt[:1], logprobs=request.prompt_logprobs, **weight_fields)
    return start, output.but(tokens=request.prompt[1:], logprobs=output.prompt_logprobs[1:])


def undeclared_weights(request: Request, claims: Claims) -> list[str]:
    """Name the request's fields that change the weights and that the backend does not declare."""
    fields = request.given(Trait.WEIGHTS)
    return [name for name in fields if CAPABILITY_OF[name] not in claims.capabilities]


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What a check is given: one transcript, with Hugging Face's numbers for the same tokens."""

    transcript: Transcript
    """The requests, the engine's outputs and the scheduler's steps."""
    claims: Claims
    """What the backend and the user say of the engine, such as its dtype and capabilities."""
    limits: Limits
    """The limits on this engine's errors, such as `logprob` and `mean_logprob`. None is no limit.
    """
    vocabulary: Vocabulary
    """The `size` of the model's vocabulary, and its `eos` ids."""
    answers: Sequence[Answer]
    """The well-formed outputs. Each has its `request`, its `output`, and `steps` with an entry for
    each token. A step has the `token`, the engine's logprobs in `reported`, and Hugging Face's in
    `expected.logprobs`.
    """
    prompts: Sequence[Answer] = ()
    """The prompts that came with `prompt_logprobs`, in the same form as `answers`."""
    of_prompts: bool = False
    """True if `answers` holds the recast prompts in place of the outputs."""
    decode: Callable[[Sequence[int]], str]
    """This function turns token ids into text."""

    def blind_to(self, *observers: Observation) -> "Result | None":
        """Return a "cannot tell" result if the kit could not read one of these in the engine, and
        otherwise None.
        """
        reasons = self.transcript.unreadable
        return next(
            (Result(reason=reasons[n], unreadable=n) for n in observers if n in reasons), None
        )

    def explain(self, answer: Answer, step: TokenStep, pick: int) -> str:
        """Return the lines to show under a finding about a token. `pick` is the right token."""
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
    """What a check found.

    With no finding and no token that could have failed, the check's answer is "cannot tell".
    """

    tokens: int = 0
    """How many tokens the check could have failed."""
    findings: list[Finding] = field(default_factory=list)
    """What the check found wrong. Add to this with `fail`."""
    shares: dict[tuple[int, int] | None, float] = field(default_factory=dict)
    """How much of its limit each output used, by request and sample. `over` fills this in.

    The key None is for a value that was measured over all outputs.
    """
    reason: str = ""
    """Why the check cannot tell, if there is a particular reason."""
    ignored: tuple[str, ...] = ()
    """The features that the engine accepted in a request, and did not act on."""
    unreadable: Reading | None = None
    """What the check could not read, if that is why it cannot tell. The run then exits with 5."""
    of_prompts: bool = False
    """True if the answers that the check looks at are prompts."""

    def fail(
        self, output: Output | None, code: str, text: str, position: int | None = None, **more: Any
    ) -> None:
        """Report something wrong, under one of the check's codes.

        `output` is the output at fault, or None if no single one is. `position` is the index of the
        token.
        """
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
        """Return whether the value breaks the limit, if there is one, and note it in `shares`.

        NaN breaks any limit.
        """
        if not limit:
            return False
        key = (output.request, output.sample) if output else None
        self.shares[key] = max(self.shares.get(key, 0.0), value / limit)
        return not value <= limit


CheckFunction = Callable[[Evidence], Result | None]
