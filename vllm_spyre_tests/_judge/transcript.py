"""Judge one transcript."""

import math
from collections.abc import Callable, Iterator, Sequence

from vllm_spyre_tests._data import vectors
from vllm_spyre_tests._data.cases import Criteria
from vllm_spyre_tests._data.expected import Expected, Query, Vocabulary
from vllm_spyre_tests._data.scenarios import Request
from vllm_spyre_tests._data.terms import Capability
from vllm_spyre_tests._data.transcripts import Output, Transcript
from vllm_spyre_tests._data.verdicts import Finding, Judgement, Limits, Trace
from vllm_spyre_tests._judge import shape
from vllm_spyre_tests._judge.draws import Draw, check_draws
from vllm_spyre_tests._judge.endings import problem_with_ending
from vllm_spyre_tests._judge.limits import mean_limit
from vllm_spyre_tests._judge.tokens import Step

_TIMING = ("phase", "arrives_at", "aborted_at", "stream", "omit_max_tokens")


def judge(
    transcript: Transcript,
    criteria: Criteria,
    limits: Limits,
    vocabulary: Vocabulary,
    expect: Callable[[Sequence[Query]], Sequence[Expected]],
) -> Judgement:
    """`expect` is asked once, about every output that is fit to compare."""
    if breakdown := transcript.breakdown:
        return Judgement(findings=(Finding(kind=breakdown.kind, message=breakdown.cause),))
    findings = [*shape.check_census(transcript), *shape.check_usage(transcript)]
    findings += [Finding(kind="compilation", message=cause) for cause in transcript.compilations]
    fit: list[tuple[Request, Output]] = []
    for output in transcript.outputs:
        if 0 <= output.request < len(transcript.requests):
            request = transcript.requests[output.request]
            if problem := shape.problem_with(request, output, vocabulary):
                findings.append(shape.about(output, problem))
            elif not request.refused and (output.tokens or output.vector):
                fit.append((request, output))

    if criteria.liveness_only:
        for request, output in fit:
            if output.tokens and (
                problem := problem_with_ending(request, output, vocabulary.eos, None)
            ):
                findings.append(shape.about(output, problem))
        return Judgement(findings=tuple(findings))

    comparison = _Comparison(criteria, limits, vocabulary)
    answers = expect([query_for(request, output, criteria, limits) for request, output in fit])
    for (request, output), expected in zip(fit, answers, strict=True):
        findings += comparison.add(request, output, expected)
    findings = findings or [*comparison.overall()]
    errors = [error for trace in comparison.traces for error in trace.errors]
    return Judgement(
        findings=tuple(sorted(findings, key=lambda finding: _when(transcript, finding))),
        tokens_checked=sum(len(output.tokens or request.prompt) for request, output in fit),
        max_error=max(errors, default=None),
        mean_error=sum(errors) / len(errors) if errors else None,
        traces=tuple(comparison.traces),
    )


def query_for(request: Request, output: Output, criteria: Criteria, limits: Limits) -> Query:
    return Query(
        request=request.without(*_TIMING),
        sample=output.sample,
        tokens=output.tokens,
        reported=tuple(tuple(sorted(step)) for step in output.logprobs or ()),
        noise=limits.noise,
        replay_seed=Capability.SEEDED_REPLAY in criteria.capabilities,
        min_p_last=criteria.min_p_last,
    )


def _when(transcript: Transcript, finding: Finding) -> tuple[float, float]:
    """The earliest wrong token comes first."""
    for output in transcript.outputs:
        if (output.request, output.sample) == (finding.request, finding.sample):
            position = finding.position
            if position is not None:
                return (*output.token_steps[position:], 0)[0], position
    return math.inf, 0


class _Comparison:
    """Compares outputs one by one, and gathers what only all of them together can show."""

    def __init__(self, criteria: Criteria, limits: Limits, vocabulary: Vocabulary) -> None:
        self._raw = Capability.RAW_LOGPROBS in criteria.capabilities
        self._limits = limits
        self._eos = vocabulary.eos
        self._draws: list[Draw] = []
        self._logprob_errors: list[float] = []
        self.traces: list[Trace] = []

    def add(self, request: Request, output: Output, expected: Expected) -> Iterator[Finding]:
        if expected.vector is not None:
            yield from self._add_vector(output, expected.vector)
            return
        raw = not request.constraint and (self._raw or not request.changes_logits)
        errors, text, reference_text = [], "", None
        found: dict[str, Finding] = {}  # a wrong token must not hide wrong logprobs after it
        for position, (token, right) in enumerate(zip(output.tokens, expected.tokens, strict=True)):
            reported = output.logprobs[position] if raw and output.logprobs else {}
            step = Step(request, token, reported, right, self._limits)
            if reported:
                errors.append(step.error or 0.0)
                self._logprob_errors.append(step.logprob_error or 0.0)
            if "logprob" not in found and (problem := step.problem()) and problem[0] not in found:
                kind, message = problem
                found[kind] = shape.about(output, (kind, message + step.explain(text)), position)
            if reference_text is None and not right.accepted and not request.constraint:
                reference_text = text + right.names[1]
            text += right.piece
            if right.draw and not request.constraint:
                penalty = max(request.repetition_penalty, 1 / request.repetition_penalty)
                slack = 2 * self._limits.noise * penalty / request.temperature
                when = (*output.token_steps[position:], None)[0]
                row, settings = len(self.traces), str(request.settings)
                self._draws.append(Draw(row, position, when, token, *right.draw, slack, settings))
        self.traces.append(
            Trace(
                request=output.request,
                sample=output.sample,
                errors=tuple(errors),
                engine_text=output.text,
                reference_text=text if reference_text is None else reference_text,
            )
        )
        yield from found.values()
        if problem := problem_with_ending(request, output, self._eos, expected):
            yield shape.about(output, problem)

    def overall(self) -> Iterator[Finding]:
        if self._draws:
            yield from check_draws(self._draws)
        if count := len(self._logprob_errors):
            mean, limit = sum(self._logprob_errors) / count, mean_limit(self._limits, count)
            if limit and mean > limit:
                message = (
                    f"the mean logprob error of {count} tokens is {mean:.3g}, over {limit:.3g}"
                )
                yield Finding(kind="logprob", message=message)

    def _add_vector(self, output: Output, right: Sequence[float]) -> Iterator[Finding]:
        got, limit = output.vector or (), self._limits.pooling or 0.0
        error = vectors.distance(got, right)
        self.traces.append(Trace(request=output.request, errors=(error,)))
        if error > limit:
            parts = ", ".join(f"{k} by {v:.3g}" for k, v in vectors.differences(got, right).items())
            starts = f"it starts {list(got[:3])}, and the reference {list(right[:3])}"
            yield shape.about(output, ("vector", f"off in {parts}, limit {limit:.3g}; {starts}"))
