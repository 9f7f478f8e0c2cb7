"""Judges one transcript: gathers the evidence, and puts it to every check.

A transcript holds some requests and the engine's outputs for them. The reference is Hugging Face's
model. A rounding pass runs it with random rounding, to measure how noisy each token is. The
calibration is a transcript of short requests, which measures the engine's own noise. A finding is
one thing that is wrong, and a share is an error divided by its limit.
"""

import functools
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from vllm_spyre_tests._base.terms import Capability, Precision
from vllm_spyre_tests._judge import errors, registry
from vllm_spyre_tests._judge.checks import shape, vector
from vllm_spyre_tests._judge.directions import Derivatives, Directions, ErrorPool, Sample, sample_of
from vllm_spyre_tests._judge.evidence import (
    Answer,
    Evidence,
    Result,
    TokenStep,
    prompt_as_answer,
    undeclared_weights,
)
from vllm_spyre_tests._judge.hooks import JudgeHooks
from vllm_spyre_tests._judge.limits import (
    DRIFT_FACTOR,
    DRIFT_FROM_LENGTH,
    FLOAT32,
    SINGLE_LOGPROB_FACTOR,
    is_calibrated,
    limits_for,
)
from vllm_spyre_tests._judge.sampler import choices
from vllm_spyre_tests._records.expected import Expected, Query, Rounding, Vocabulary
from vllm_spyre_tests._records.findings import Finding
from vllm_spyre_tests._records.recordings import Claims, Weights
from vllm_spyre_tests._records.requests import Request, fields_with
from vllm_spyre_tests._records.traits import Trait
from vllm_spyre_tests._records.transcripts import Output, Transcript
from vllm_spyre_tests._records.verdicts import CheckOutcome, Judgement, Limits, Trace

_RECHECKS = ((0.6, 4), (0.66, 12))
"""Pairs of a share of a limit, and the rounding passes that an output over that share gets."""
_SMALL_MODEL_RECHECKS = ((0.6, 4), (0.66, 64))
"""Twelve passes can misjudge a token's noise by a sixth, so a small model gets more."""
_DRIFT_RECHECKS = ((0.6, 2),)
"""In float32, the passes measure how far the rotary angles drift along the context."""
_SMALL_MODEL_BYTES = 40_000_000
_CALIBRATION_PASSES = 2
_UNREPORTED_FACTOR = 1.5
"""The bound on an unreported logprob, as a multiple of the limit on a token's root mean square."""
_CACHED_JUDGEMENTS = 64

_Outputs = set[tuple[int, int] | None]
"""A set of outputs, each given by its request and sample. None stands for all of them."""


class Reference(Derivatives, Protocol):
    """The reference, as the judge sees it."""

    weights: Weights

    @property
    def vocabulary(self) -> Vocabulary: ...
    def decode(self, tokens: Sequence[int]) -> str: ...
    def configured(self, changes: Mapping[str, float | None]) -> "Reference | None": ...
    def expect(self, queries: Sequence[Query]) -> list[Expected]: ...
    def rounding(self, query: Query, precision: Precision, passes: int) -> list[Rounding]: ...
    def rounded(self, query: Query, precision: Precision) -> Output: ...
    def typical_rounding(self, precision: Precision) -> Rounding: ...


class Judge:
    """Judges transcripts of one model, each of them once.

    `claims` says what the engine is held to, such as its precision and its capabilities.
    """

    def __init__(
        self,
        claims: Claims,
        reference: Reference,
        features: Sequence[JudgeHooks],
        pool: ErrorPool | None = None,
    ) -> None:
        """`pool` gathers the logprob errors of all the tests of one engine, for `directions.py`."""
        self.pool = pool or ErrorPool()
        self._claims, self._reference, self.features = claims, reference, features
        self._calibration: Transcript | None = None
        self._limits: Limits | None = None
        self._seen: list[Judgement] = []
        added = registry.added() if claims.checks else {}
        self._checks = registry.built_in(features)
        self._checks |= {name: added[name] for name in claims.checks if name in added}

    def calibrate(self, calibration: Transcript | None) -> None:
        """Take the engine's noise from this transcript."""
        if calibration != self._calibration:
            self._calibration, self._limits, self._seen = calibration, None, []

    @property
    def limits(self) -> Limits:
        if self._limits is None:
            kind, typical = self._reference.weights.kind, self._reference.typical_rounding
            self._limits = limits_for(self._claims, kind, typical, self._noise_ratio())
        return self._limits

    def judge(self, transcript: Transcript) -> Judgement:
        for judgement in self._seen:
            if judgement.transcript is transcript:
                return judgement
        judgement = self._judge(transcript)
        self._seen = [*self._seen[-_CACHED_JUDGEMENTS:], judgement]
        return judgement

    def configured(self, changes: Mapping[str, float | None]) -> "Judge | None":
        """Return a judge for the model with these values in `config.json`, if it has such keys."""
        if not (reference := self._reference.configured(changes)):
            return None
        judge = Judge(self._claims, reference, self.features)
        judge.calibrate(self._calibration)
        return judge

    @property
    def directions(self) -> Directions:
        return Directions(self.pool, self._reference, self._claims.computes_in, self.limits)

    def samples(self, transcripts: Iterable[Transcript]) -> Iterator[Sample]:
        """Yield the errors of the transcripts' outputs, to test if a model part is mis-scaled."""
        for answer in (a for transcript in transcripts for a in self.answers(transcript)):
            query = self._query(answer.request, answer.output).model_inputs_only()
            if sample := sample_of(answer, query):
                yield sample

    def answers(self, transcript: Transcript) -> list[Answer]:
        return self._answers(transcript, self.limits)

    def in_the_format(self, answer: Answer) -> Output:
        """Return the reference's output after the same tokens, if it rounds as the engine does."""
        query = self._query(answer.request, answer.output)
        return self._reference.rounded(query, self._claims.computes_in)

    def expected(self, request: Request, output: Output) -> Expected:
        return self._reference.expect([self._query(request, output)])[0]

    def with_measured_noise(self, request: Request, output: Output) -> Answer:
        """Return the answer with the widest limits that a recheck gives it."""
        passes = max((passes for _, passes in self._rechecks()), default=0)
        return self._answer(request, output, self.expected(request, output), self.limits, passes)

    def wrong_picks(self, request: Request, output: Output) -> set[int]:
        """Return the positions at which this output is not what this request would pick."""
        answer = self.with_measured_noise(request, output)
        evidence = self._evidence(Transcript(requests=(request,)), [answer])
        return {at for at, choice in enumerate(choices(evidence, answer)) if not choice.allowed}

    def _judge(self, transcript: Transcript) -> Judgement:
        if not transcript.crash:
            return self._checked(transcript)
        finding = transcript.crash.finding
        if any(output.tokens for output in transcript.outputs):
            # After a crash, only the findings about the tokens that did come count.
            so_far = self._checked(transcript)
            if wrong := [f for f in so_far.findings if f.kind in ("logprob", "token")]:
                return so_far.but(checks=(), findings=(finding, *wrong))
        return Judgement(transcript=transcript, findings=(finding,))

    def _checked(self, transcript: Transcript) -> Judgement:
        """Run every check, and again with measured noise for the outputs that are near a limit."""
        answers = self.answers(transcript)
        evidence = replace(self._evidence(transcript, answers), prompts=self._prompts(answers))
        results = self._ask_every_check(evidence)
        # So far every token counts as a typical one, which is the strictest way to judge it.
        for share, passes in self._rechecks():
            noisy = [result for name, result in results.items() if self._checks[name].noisy]
            of_answers = _unclear([result for result in noisy if not result.of_prompts], share)
            of_prompts = _unclear([result for result in noisy if result.of_prompts], share)
            if not (of_answers or of_prompts):
                break
            evidence = replace(
                evidence,
                answers=self._with_measured_noise(evidence.answers, of_answers, passes),
                prompts=self._with_measured_noise(evidence.prompts, of_prompts, passes),
            )
            results = self._ask_every_check(evidence)
        for name, package in self._claims.checks.items():
            if name not in self._checks:
                results[name] = Result(
                    reason=f"the check {name!r} needs the package {package}", unreadable="checks"
                )
        return _summed_up(evidence, results)

    def _ask_every_check(self, evidence: Evidence) -> dict[str, Result]:
        return {name: result for name, check in self._checks.items() if (result := check(evidence))}

    def _with_measured_noise(
        self, answers: Sequence[Answer], unclear: _Outputs, passes: int
    ) -> list[Answer]:
        return [
            self._answer(a.request, a.output, a.expected, self.limits, passes)
            if a.expected and {(a.output.request, a.output.sample), None} & unclear
            else a
            for a in answers
        ]

    def _rechecks(self) -> Sequence[tuple[float, int]]:
        # Limits are `relative` to the measured noise in 16 bits, and grow `by_length` in float32.
        if not self.limits.relative:
            return _DRIFT_RECHECKS if self.limits.by_length else ()
        return _SMALL_MODEL_RECHECKS if self._reference.size < _SMALL_MODEL_BYTES else _RECHECKS

    def _noise_ratio(self) -> float | None:
        """Return the engine's errors on the calibration, over those of the rounding passes.

        Text and images are measured apart, and the noisier counts.
        """
        if not (self._calibration and is_calibrated(self._claims, self._reference.weights.kind)):
            return None
        answers = self._answers(self._calibration, Limits())
        paths = ([a for a in answers if bool(a.request.images) == has] for has in (False, True))
        return max((r for path in paths if (r := self._ratio_of(path)) is not None), default=None)

    def _ratio_of(self, answers: Sequence[Answer]) -> float | None:
        """Return the noise ratio of these answers.

        For a mixture of experts it is the median, since one token that the engine or the reference
        routes to another expert would outweigh the rest.
        """
        engine_errors = [
            errors.spread(a, a.steps[0]) if a.steps else vector.error(a) for a in answers
        ]
        rounding = [self._rounding(a.request, a.output, _CALIBRATION_PASSES)[0] for a in answers]
        format_errors = [entry.spread for entry in rounding]
        if not (sum(format_errors) > 0 and math.isfinite(sum(engine_errors))):
            return None
        has_experts = rounding[0].across_ties is not None
        if has_experts and all(format_errors):
            return statistics.median(
                a / b for a, b in zip(engine_errors, format_errors, strict=True)
            )
        return sum(engine_errors) / sum(format_errors)

    @functools.cached_property
    def _typical(self) -> Rounding:
        """The median token's rounding error: `spread` of the logprobs, `shift` of the logsumexp."""
        measured = self._reference.typical_rounding(self._claims.computes_in)
        return Rounding(spread=measured.spread or 1e-30, shift=measured.shift)

    def _rounding(self, request: Request, output: Output, passes: int) -> list[Rounding]:
        query = self._query(request, output)
        return self._reference.rounding(query, self._claims.computes_in, passes)

    def _drift_factors(self, request: Request, output: Output, passes: int) -> list[float]:
        """Return by how much the drift of the rotary angles widens each token's float32 limit.

        The output's worst drift is taken to be that at its end, and is scaled down linearly for
        earlier tokens, since an angle's error is proportional to its position.
        """
        start, end = len(request.prompt), len(request.prompt) + len(output.tokens)
        if end <= DRIFT_FROM_LENGTH:
            return []
        drift = max(
            rounding.worst + rounding.shift for rounding in self._rounding(request, output, passes)
        )
        return [
            max(1.0, DRIFT_FACTOR * drift / FLOAT32 * (at + 1) / end) for at in range(start, end)
        ]

    def _query(self, request: Request, output: Output) -> Query:
        query = Query(
            request=request.without(*fields_with(Trait.DELIVERY), "prompt_logprobs"),
            sample=output.sample,
            tokens=output.tokens,
            reported=tuple(tuple(sorted(step)) for step in output.logprobs or ()),
            replay_seed=Capability.SEEDED_REPLAY in self._claims.capabilities,
        )
        if not self._claims.drafter or not _has_plain_drafts(request):
            return query
        steps = output.token_steps
        starts = [at for at in range(1, len(steps)) if steps[at - 1] != steps[at]]
        return query.but(drafter=self._claims.drafter, drafts=starts)

    def _evidence(self, transcript: Transcript, answers: Sequence[Answer]) -> Evidence:
        return Evidence(
            transcript=transcript,
            claims=self._claims,
            limits=self.limits,
            vocabulary=self._reference.vocabulary,
            answers=answers,
            decode=self._reference.decode,
        )

    def _answers(self, transcript: Transcript, limits: Limits) -> list[Answer]:
        fit = shape.fit_to_compare(transcript, self._reference.vocabulary, self._claims)
        if self._claims.liveness_only:
            return [Answer(request=request, output=output) for request, output in fit]
        declared, undeclared = list[tuple[Request, Output]](), list[tuple[Request, Output]]()
        for request, output in fit:
            fields = undeclared_weights(request, self._claims)
            (undeclared if fields else declared).append((request, output))
        return [*self._compared(declared, limits), *(self._undeclared(*p) for p in undeclared)]

    def _prompts(self, answers: Sequence[Answer]) -> list[Answer]:
        pairs = [
            prompt_as_answer(answer.request, answer.output)
            for answer in answers
            if answer.expected and answer.output.prompt_logprobs and len(answer.request.prompt) > 1
        ]
        return self._compared(pairs, self.limits)

    def _undeclared(self, request: Request, output: Output) -> Answer:
        """Return the answer to a request for weights (LoRA) that the backend does not declare.

        It is compared with the base model if most tokens match it, which means that the engine
        ignored those weights. Otherwise it is compared with nothing.
        """
        plain = request.without(*undeclared_weights(request, self._claims))
        (base,) = self._compared([(plain, output)], self.limits)
        near = [errors.largest(base, step) <= step.bound for step in base.steps if step.reported]
        return base if 2 * sum(near) > len(near) else Answer(request=request, output=output)

    def _compared(self, pairs: Sequence[tuple[Request, Output]], limits: Limits) -> list[Answer]:
        numbers = self._reference.expect([self._query(*pair) for pair in pairs])
        return [
            self._answer(request, output, expected, limits, passes=0)
            for (request, output), expected in zip(pairs, numbers, strict=True)
        ]

    def _answer(
        self, request: Request, output: Output, expected: Expected, limits: Limits, passes: int
    ) -> Answer:
        """Pair each token with the reference's numbers and its bounds.

        With no `passes`, every token counts as being as noisy as a typical one.
        """
        rounding = self._rounding(request, output, passes) if passes and limits.relative else []
        rounding = [entry.worst_case for entry in rounding]
        noise_factors = [max(1.0, entry.spread / self._typical.spread) for entry in rounding]
        if passes and limits.by_length:
            noise_factors = self._drift_factors(request, output, passes)
        noise_factors = noise_factors or [1.0] * max(1, len(output.tokens))
        has_raw = Capability.RAW_LOGPROBS in self._claims.capabilities
        logprobs = output.logprobs if has_raw or not request.changes_logits else None
        steps = []
        for position, right in enumerate(expected.tokens):
            bound = shift = limits.effective_logprob_limit
            worst_logprob_bound = limits.logprob or math.inf
            if limits.relative:
                worst_logprob_bound *= SINGLE_LOGPROB_FACTOR * noise_factors[position]
                bound *= _UNREPORTED_FACTOR * noise_factors[position]
                token_shift = max(self._typical.shift, rounding[position].shift if rounding else 0)
                shift *= _UNREPORTED_FACTOR * token_shift / self._typical.spread
            elif limits.by_length:
                bound = shift = worst_logprob_bound = bound * noise_factors[position]
            steps.append(
                TokenStep(
                    position=position,
                    token=output.tokens[position],
                    reported=logprobs[position] if logprobs else {},
                    expected=right,
                    noise_factor=noise_factors[position],
                    bound=bound,
                    worst_logprob_bound=worst_logprob_bound,
                    normaliser_bound=shift,
                )
            )
        return Answer(
            request=request,
            output=output,
            expected=expected,
            steps=steps,
            noise_factor=noise_factors[0],
        )


def _has_plain_drafts(request: Request) -> bool:
    """Return whether the reference can predict the request's speculative drafts.

    An engine may sample the drafts of a request with a temperature, or cut them short by a grammar.
    """
    changes_the_model = request.given(Trait.WEIGHTS)
    return not (request.temperature or request.constraint or changes_the_model or request.images)


def _unclear(results: Sequence[Result], max_share: float) -> _Outputs:
    """Return the outputs to recheck: those with a finding, or an error over `max_share`."""
    unclear: _Outputs = set()
    for result in results:
        unclear |= {key for key, share in result.shares.items() if share > max_share}
        unclear |= {None if f.request is None else (f.request, f.sample) for f in result.findings}
    return unclear


def _summed_up(evidence: Evidence, results: dict[str, Result]) -> Judgement:
    """Gather the checks' results into a judgement, with the earliest finding first."""
    outputs = {(output.request, output.sample): output for output in evidence.transcript.outputs}

    def when(finding: Finding) -> tuple[float, int]:
        if finding.request is None or finding.position is None:
            return math.inf, 0
        step = outputs[finding.request, finding.sample].step_of(finding.position)
        return step or 0, finding.position

    firsts, repeats = first_picks(
        sorted((f for r in results.values() for f in r.findings), key=when)
    )
    compared = [answer for answer in evidence.answers if answer.expected]
    return Judgement(
        transcript=evidence.transcript,
        checks=tuple(_outcome_of(name, result) for name, result in results.items()),
        findings=tuple(firsts),
        repeats=tuple(repeats),
        tokens_checked=sum(
            len(a.output.tokens or a.request.prompt) for a in (*compared, *evidence.prompts)
        ),
        traces=tuple(_trace(evidence, answer) for answer in compared),
        worst_of_prompts=max(
            (
                errors.headline(prompt, step, evidence.limits)
                for prompt in evidence.prompts
                for step in prompt.steps
                if step.reported
            ),
            default=None,
        ),
    )


def first_picks(findings: Sequence[Finding]) -> tuple[list[Finding], list[Finding]]:
    """Split the findings in two: all but an output's later wrong picks, and those later picks."""
    firsts, repeats, seen = list[Finding](), list[Finding](), set()
    for finding in findings:
        if finding.code != "token.pick":
            firsts.append(finding)
            continue
        (repeats if (finding.request, finding.sample) in seen else firsts).append(finding)
        seen.add((finding.request, finding.sample))
    return firsts, repeats


def _outcome_of(name: str, result: Result) -> CheckOutcome:
    share = max(result.shares.values(), default=None)
    if result.findings:
        return CheckOutcome(name=name, answer="fails", tokens=result.tokens, share=share)
    if result.tokens:
        return CheckOutcome(name=name, answer="holds", tokens=result.tokens, share=share)
    return CheckOutcome(
        name=name,
        answer="cannot tell",
        reason=result.reason,
        ignored=result.ignored,
        unreadable=result.unreadable,
    )


def _trace(evidence: Evidence, answer: Answer) -> Trace:
    """Return the output's errors by token, and the reference's text up to the first wrong token."""
    output = answer.output
    if not answer.steps:
        return Trace(request=output.request, errors=(vector.error(answer),))
    text = ""
    for step, choice in zip(answer.steps, choices(evidence, answer), strict=True):
        pick = choice.pick if answer.request.changes_logits else step.expected.top(1)[0]
        lead = step.expected.logprobs[pick] - step.expected.logprobs[step.token]
        # Each of the two logprobs may be off by `bound`, so a smaller lead is a tie.
        if not choice.allowed or (not answer.request.changes_logits and lead > 2 * step.bound):
            text += evidence.decode([pick])
            break
        text += step.expected.piece
    return Trace(
        request=output.request,
        sample=output.sample,
        errors=tuple(
            errors.headline(answer, s, evidence.limits) for s in answer.steps if s.reported
        ),
        engine_text=output.text,
        reference_text=text,
    )
