"""A symptom is how a script recognizes a wrong output without the kit or Hugging Face's model.

It holds the right values and their limit, or else the wrong output itself. A finding is one thing
that a check found wrong, and a step is one token of an output.
"""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm_spyre_tests._judge import errors
from vllm_spyre_tests._judge.checks.shape import HIGHEST_LOGPROB
from vllm_spyre_tests._judge.checks.vector import limit_on
from vllm_spyre_tests._judge.evidence import Answer, TokenStep, prompt_as_answer
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._records.expected import TOP, distance
from vllm_spyre_tests._records.findings import Finding
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import Output
from vllm_spyre_tests._records.verdicts import Judgement

_IN_THE_OUTPUT = {"length", "finish", "text", "output.missing", "output.abort"}
"""A finding of these kinds or codes shows in an output's tokens, text or finish reason."""


@dataclass(frozen=True)
class Symptom:
    """`name` chooses the script's code, which reads the `values`."""

    name: str
    values: dict[str, Any]


def symptom_of(failure: Judgement, judge: Judge) -> Symptom | None:
    """Return a symptom of the failure's first finding, or None if no single output shows it."""
    first, transcript = failure.findings[0], failure.transcript
    if first.request is None and first.code == "logprob.prompt":
        outputs = list(transcript.outputs)
    elif first.request is None:
        outputs = [
            answer.output for answer in judge.answers(transcript) if _may_be_wrong(answer, judge)
        ]
    else:
        place = (first.request, first.sample)
        outputs = [o for o in transcript.outputs if (o.request, o.sample) == place]
    for output in outputs:
        for symptom in _symptoms(first, transcript.requests[output.request], output, judge):
            where = {"request": output.request, "sample": output.sample}
            return Symptom(symptom.name, where | symptom.values)
    return None


def _may_be_wrong(answer: Answer, judge: Judge) -> bool:
    """Say whether the answer is over a limit before its noise is measured, which takes time."""
    limits = judge.limits
    if not answer.steps:
        return any(_wrong_vector(answer, judge))
    limit = limits.logprob or limits.probability or 0
    return any(errors.headline(answer, s, limits) > limit for s in answer.steps if s.reported)


def _symptoms(
    finding: Finding, request: Request, output: Output, judge: Judge
) -> Iterator[Symptom]:
    """Yield the ways in which this output shows the finding, the plainest first."""
    if finding.code == "prompt":
        if output.prompt in (None, request.prompt):
            field, ids = "encoder_prompt_token_ids", request.encoder_prompt or ()
        else:
            field, ids = "prompt_token_ids", request.prompt
        yield Symptom("prompt", {"field": field, "ids": list(ids)})
    elif finding.code == "logprob.invalid":
        yield Symptom("invalid_logprob", {"highest": HIGHEST_LOGPROB})
    elif finding.code == "vector.invalid":
        yield Symptom("invalid_vector", {})
    elif finding.kind == "vector":
        yield from _wrong_vector(judge.with_measured_noise(request, output), judge)
    elif finding.code == "logprob.prompt" and output.prompt_logprobs:
        prompt = judge.with_measured_noise(*prompt_as_answer(request, output))
        for name, step, values in _wrong_logprobs(prompt, judge):
            yield Symptom(name, {"prompt_token": step.position + 1} | values)
    elif finding.kind == "logprob":
        for name, step, values in _wrong_logprobs(
            judge.with_measured_noise(request, output), judge
        ):
            # Without a seed, only the logprobs before the first draw are the same in every run.
            if not (request.is_unseeded and step.position):
                yield Symptom(name, {"after": list(output.tokens[: step.position])} | values)
    elif request.is_unseeded:
        return
    elif finding.code == "token.pick" and finding.position is not None:
        yield Symptom("tokens", {"bad_tokens": list(output.tokens[: finding.position + 1])})
    elif {finding.kind, finding.code} & _IN_THE_OUTPUT and finding.request is not None:
        bad_output = [list(output.tokens), output.text, output.finish_reason]
        yield Symptom("output", {"bad_output": bad_output})


def _wrong_vector(answer: Answer, judge: Judge) -> Iterator[Symptom]:
    right = answer.expected.vector if answer.expected else None
    limit = limit_on(answer, judge.limits)
    if right and limit and distance(answer.output.vector or (), right) > limit:
        # Nine digits hold a float32 exactly.
        yield Symptom("vector", {"limit": limit, "vector": [float(f"{x:.9g}") for x in right]})


def _wrong_logprobs(
    answer: Answer, judge: Judge
) -> Iterator[tuple[str, TokenStep, dict[str, Any]]]:
    """Yield each step with one logprob over its limit, and then each whose errors spread too far.

    The second is how a smaller fault shows in 16 bits, where the limits are `relative` to the noise.
    """
    limits, steps = judge.limits, [step for step in answer.steps if step.reported]
    for step in steps:
        limit = step.worst_logprob_bound if limits.logprob else limits.effective_logprob_limit
        if not errors.largest(answer, step) <= limit:
            yield "logprob", step, {"limit": limit, "logprobs": _right_logprobs(step)}
    for step in steps if limits.relative and limits.logprob else ():
        differences = list(errors.differences(answer, step).values())
        limit = (limits.logprob or 0) * step.noise_factor * errors.scatter(len(differences))
        if len(differences) > 1 and statistics.stdev(differences) > limit:
            yield "spread", step, {"limit": limit, "logprobs": _right_logprobs(step)}


def _right_logprobs(step: TokenStep) -> dict[int, float]:
    """Return the reference's logprobs of the ids that the engine listed, and that it should list."""
    ids = [*step.expected.top(min(len(step.reported), TOP)), *step.reported]
    return {token: step.expected.logprobs[token] for token in ids}
