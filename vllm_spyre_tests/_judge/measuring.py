"""Turns a round of `qualify` into samples of its figures.

An engine reports only its 20 likeliest tokens. The kit takes all the others to share the remaining
probability in the same proportions as Hugging Face gives them. That is the kindest reading, so the
KL divergence is a lower bound of the true one.
"""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from vllm_spyre_tests._judge.evidence import Answer
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._records.measurements import Measurement, Sample
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.transcripts import Output, Transcript

_Values = dict[str, tuple[float, ...]]
_LEAST_REST = 1e-6
"""A smaller rest of the probability is lost in the rounding of the reported logprobs."""
_LEAST_LOGPROB = -100.0
"""A logprob that is lower than this, or is not a number, counts as this."""


def samples_of(recording: Recording, judge: Judge) -> list[Sample]:
    measurement, (transcript, *_) = recording.measurement, recording.transcripts
    if not measurement or transcript.role != "scenario" or transcript.crash:
        return []
    if measurement.subject == "speed":
        return list(_speeds(transcript))
    if measurement.subject == "invariance":
        return list(_changes(transcript, measurement))
    answers = [answer for answer in judge.answers(transcript) if answer.expected]
    of_kind = _of_tokens if recording.kind == "decoder" else _of_vectors
    return list(of_kind(answers, measurement, judge))


def _of_tokens(answers: Sequence[Answer], given: Measurement, judge: Judge) -> Iterator[Sample]:
    for answer in (a for a in answers if a.steps and all(step.reported for step in a.steps)):
        index = answer.output.request
        following, rounded = given.next_tokens[index], None
        if given.costs_the_format:
            rounded = judge.in_the_format(answer)
        yield Sample(
            kind=given.kinds[index],
            position=len(answer.request.prompt),
            values=_divergences(answer, answer.output, following),
            of_the_format=_divergences(answer, rounded, following) if rounded else {},
        )


def _divergences(answer: Answer, output: Output, following: int | None) -> _Values:
    """Compare an output's picks and logprobs with Hugging Face's, after the same tokens."""
    columns = defaultdict[str, list[float]](list)
    for step, token, table in zip(answer.steps, output.tokens, output.logprobs or (), strict=True):
        right = _with_the_rest({listed: step.expected.logprobs[listed] for listed in table})
        got = _with_the_rest(table)
        # The two further terms add up to 0, and keep rounding from making the sum negative.
        terms = (p * math.log(p / got[t]) - p + got[t] for t, p in right.items())
        columns["kl"].append(max(sum(terms), 0.0))
        columns["agreement"].append(token == step.expected.top(1)[0])
        columns["unlisted"].append(right[None])
        if step.position == 0 and following is not None:
            outcome = following if following in got else None
            columns["surprise"].append(math.log(right[outcome] / got[outcome]))
    return {name: tuple(values) for name, values in columns.items()}


def _with_the_rest(logprobs: Mapping[int, float]) -> dict[int | None, float]:
    """Return the probabilities. That of all other tokens together has the key None."""
    listed: dict[int | None, float] = {
        token: math.exp(min(value, 0.0) if value > _LEAST_LOGPROB else _LEAST_LOGPROB)
        for token, value in logprobs.items()
    }
    return listed | {None: max(1 - sum(listed.values()), _LEAST_REST)}


def _of_vectors(answers: Sequence[Answer], given: Measurement, judge: Judge) -> Iterator[Sample]:
    for _, members in itertools.groupby(answers, lambda a: a.output.request // given.group_size):
        if len(group := list(members)) < given.group_size:
            continue
        right = [a.expected.vector or () for a in group if a.expected]
        rounded = [judge.in_the_format(a) for a in group] if given.costs_the_format else []
        yield Sample(
            kind=given.kinds[group[0].output.request],
            position=max(len(answer.request.prompt) for answer in group),
            values=_likeness([answer.output.vector or () for answer in group], right),
            of_the_format=_likeness([o.vector or () for o in rounded], right) if rounded else {},
        )


def _likeness(got: Sequence[Sequence[float]], right: Sequence[Sequence[float]]) -> _Values:
    """Compare the rankings. Embeddings are ranked by their likeness to the group's first."""
    are_scores = len(right[0]) == 1
    scores = (
        [v[0] for v in vectors] if are_scores else [_cosine(vectors[0], v) for v in vectors[1:]]
        for vectors in (got, right)
    )
    pairs = itertools.combinations(zip(*scores, strict=True), 2)
    # A pair that Hugging Face ties, as when a passage comes twice, has no right order.
    order = tuple((a - b) * (c - d) > 0 for (a, c), (b, d) in pairs if c != d)
    values: _Values = {"order": order} if order else {}
    return values if are_scores else values | {"cosine": tuple(map(_cosine, got, right))}


def _cosine(one: Sequence[float], other: Sequence[float]) -> float:
    """A vector of the wrong length, or one that is not finite, has the cosine 0."""
    product = sum(a * b for a, b in zip(one, other, strict=True)) if len(one) == len(other) else 0
    cosine = product / (math.hypot(*one) * math.hypot(*other) or math.inf)
    return min(cosine, 1.0) if math.isfinite(cosine) else 0.0


def _speeds(transcript: Transcript) -> Iterator[Sample]:
    """Each phase has one load, whose requests are all sent at once."""
    for _, members in itertools.groupby(
        transcript.outputs, lambda output: transcript.requests[output.request].phase
    ):
        outputs = list(members)
        if not all(times := [output.seconds for output in outputs]):
            continue
        request = transcript.requests[outputs[0].request]
        tokens = sum(len(o.tokens or transcript.requests[o.request].prompt) for o in outputs)
        values = {
            "first_token": (statistics.mean(own[0] for own in times),),
            "throughput": (tokens / max(own[-1] for own in times),),
        }
        if gaps := [(own[-1] - own[0]) / (len(own) - 1) for own in times if len(own) > 1]:
            values["between_tokens"] = (statistics.mean(gaps),)
        sizes = f"{len(request.prompt)} tokens in, {len(outputs[0].tokens)} out"
        yield Sample(kind=sizes, position=len(outputs), values=values)


def _changes(transcript: Transcript, measurement: Measurement) -> Iterator[Sample]:
    """Each prompt is sent alone at first, and then again with neighbours or to hit the cache."""
    alone: dict[tuple[int, ...], tuple[int, ...]] = {}
    for output in (output for output in transcript.outputs if output.tokens):
        prompt, kind = transcript.requests[output.request].prompt, measurement.kinds[output.request]
        # A server does not say which request hit the cache, or which ones shared a step.
        has_company = any(
            transcript.shared_a_step(output.request, other.request)
            for other in transcript.outputs
            if other is not output
        )
        has_met_it = not output.token_steps or (
            output.cached_tokens if kind == "cache" else has_company
        )
        if not kind:
            alone[prompt] = output.tokens
        elif prompt in alone and has_met_it:
            yield Sample(values={kind: (output.tokens != alone[prompt],)})
