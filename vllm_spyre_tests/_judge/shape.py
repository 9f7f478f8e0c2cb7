"""What can be said of a transcript without a reference: nothing is missing, extra or invalid."""

import math
from collections import Counter
from collections.abc import Iterator

from vllm_spyre_tests._data.cases import FindingKind
from vllm_spyre_tests._data.expected import Vocabulary
from vllm_spyre_tests._data.scenarios import Request
from vllm_spyre_tests._data.transcripts import Output, Transcript
from vllm_spyre_tests._data.verdicts import Finding

Problem = tuple[FindingKind, str]


def about(output: Output, problem: Problem, position: int | None = None) -> Finding:
    where = f"request {output.request}" + (f", sample {output.sample}" if output.sample else "")
    where += "" if position is None else f", token {position}"
    return Finding(
        kind=problem[0],
        message=f"{where}: {problem[1]}",
        request=output.request,
        sample=output.sample,
        position=position,
    )


def check_census(transcript: Transcript) -> Iterator[Finding]:
    """Every request has each of its samples once, and there are no others."""
    seen = Counter((output.request, output.sample) for output in transcript.outputs)
    asked = Counter(
        (index, sample) for index, r in enumerate(transcript.requests) for sample in range(r.n)
    )
    for counts, text in ((asked - seen, "there is no output"), (seen - asked, "an extra output")):
        for request, sample in counts:
            yield about(Output(request=request, sample=sample), ("output", text))


def check_usage(transcript: Transcript) -> Iterator[Finding]:
    for index, request in enumerate(transcript.requests):
        samples = transcript.samples(index)
        generated = sum(len(sample.tokens) for sample in samples)
        right = (len(request.prompt), generated, len(request.prompt) + generated)
        if (usage := samples[0].usage) not in (None, right):
            text = f"usage (prompt, completion, total) is {usage}, and should be {right}"
            yield about(samples[0], ("usage", text))


def problem_with(request: Request, output: Output, vocabulary: Vocabulary) -> Problem | None:
    """What makes this output unfit to compare, if anything."""
    if request.refused:
        turned_down = output.refusal is not None or (output.finish_reason and not output.tokens)
        return None if turned_down else ("refusal", "it should have been refused, and was not")
    if output.refusal is not None:
        return "refusal", f"a valid request was refused: {output.refusal}"
    for name, got, sent in (
        ("prompt", output.prompt, request.prompt),
        ("encoder prompt", output.encoder_prompt, request.encoder_prompt),
    ):
        if got is not None and sent is not None and got != sent:
            same = next((i for i, (a, b) in enumerate(zip(got, sent)) if a != b), None)  # noqa: B905
            at = min(len(got), len(sent)) if same is None else same
            return "prompt", (
                f"the {name} has {len(got)} ids for {len(sent)}, and from index {at} reads "
                f"{list(got[at : at + 8])} for {list(sent[at : at + 8])}"
            )
    if output.vector is not None:
        whole = output.vector and all(map(math.isfinite, output.vector))
        return None if whole else ("vector", "the result is empty, NaN or infinite")
    if output.aborted is None and not output.tokens:
        return "output", "the engine returned nothing"
    if output.aborted is not None and any(step >= output.aborted for step in output.token_steps):
        return "output", f"tokens kept coming after the abort at step {output.aborted}"
    for token in (*output.tokens, *(t for step in output.logprobs or () for t in step)):
        if not 0 <= token < vocabulary.size:
            return "output", f"id {token} is outside the vocabulary of {vocabulary.size}"
    return _logprob_problem(request, output)


def _logprob_problem(request: Request, output: Output) -> Problem | None:
    steps, count = output.logprobs or (), request.logprobs
    if count is None:
        return ("output", "logprobs came back unasked") if any(steps) else None
    if len(steps) != len(output.tokens):
        return "output", f"there are logprobs for {len(steps)} of {len(output.tokens)} tokens"
    for position, (token, step) in enumerate(zip(output.tokens, steps, strict=True)):
        if any(map(math.isnan, step.values())):
            return "logprob", f"a logprob of token {position} is NaN"
        if token not in step:
            return "output", f"token {position} ({token}) is missing from its own logprobs"
        if not count <= len(step) <= count + 1:
            return (
                "output",
                f"token {position} has {len(step)} logprobs, and {count} were asked for",
            )
    return None
