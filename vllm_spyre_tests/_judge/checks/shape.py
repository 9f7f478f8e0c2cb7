"""No output is missing, extra or invalid. This check needs no comparison with Hugging Face.

The prompt's ids and the usage counts are right, no logprob is NaN or above zero, and nothing is
aborted unasked. A refusal is a `ValueError`, one of vLLM's client errors, a 400, or an empty output
that ends with `length` or `abort`.
"""

import math
from collections import Counter
from collections.abc import Sequence

from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._records.expected import Vocabulary
from vllm_spyre_tests._records.locations import Area
from vllm_spyre_tests._records.recordings import Claims
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import Output, Transcript

_HANDLING_CODES = ("prompt", "usage", "refusal.unexpected", "refusal.missing", "refusal.error")
_OUTPUT_CODES = ("output.missing", "output.extra", "output.malformed", "output.abort")
_CODES: dict[str, Area] = {
    **dict.fromkeys(_OUTPUT_CODES, "cannot tell"),
    **dict.fromkeys(_HANDLING_CODES, "request handling"),
    **dict.fromkeys(["logprob.invalid", "vector.invalid"], "cannot tell"),
}
_Flaw = tuple[str, str]
"""A code and a message."""
_DISMISSALS = ("length", "abort")
"""The reasons with which a scheduler ends a request that it will not run."""
HIGHEST_LOGPROB = 0.01
"""The highest valid logprob is zero, with room for rounding in 16 bits."""
_ERRORS_THAT_ARE_NO_REFUSAL = (
    "NameError",
    "UnboundLocalError",
    "AttributeError",
    "TypeError",
    "KeyError",
    "IndexError",
    "AssertionError",
    "ZeroDivisionError",
    "RuntimeError",
    "ImportError",
    "ModuleNotFoundError",
)
"""These are names, since runs stored in the kit's first format have any exception as a refusal."""


@check(codes=_CODES)
def shape(evidence: Evidence) -> Result:
    transcript = evidence.transcript
    result = Result(tokens=sum(len(output.tokens) or 1 for output in transcript.outputs))
    seen = Counter((output.request, output.sample) for output in transcript.outputs)
    asked = Counter(
        (i, n) for i, request in enumerate(transcript.requests) for n in range(request.n)
    )
    for index, sample in asked - seen:
        result.fail(Output(request=index, sample=sample), "output.missing", "there is no output")
    for index, sample in seen - asked:
        result.fail(Output(request=index, sample=sample), "output.extra", "an extra output")

    generated: Counter[int] = Counter()
    for output in transcript.outputs:
        generated[output.request] += len(output.tokens)
    for request, output in _pairs(transcript):
        counted = (len(request.prompt), generated[output.request])
        usage = (*counted, sum(counted))
        if output.sample == 0 and output.usage not in (None, usage):
            text = f"usage (prompt, completion, total) is {output.usage}, and should be {usage}"
            result.fail(output, "usage", text, got=output.usage, expected=usage)
        flaw = _flaw(request, output, evidence.vocabulary, evidence.claims)
        if flaw:
            code, text = flaw
            got, expected = (output.prompt, request.prompt) if code == "prompt" else (None, None)
            words = output.error or output.refusal or ""
            result.fail(output, code, text, words=words, got=got, expected=expected)
    return result


def fit_to_compare(
    transcript: Transcript, vocabulary: Vocabulary, claims: Claims
) -> list[tuple[Request, Output]]:
    """Return the well-formed outputs, with their requests, for comparison with the reference."""
    return [
        (request, output)
        for request, output in _pairs(transcript)
        if (output.tokens or output.vector)
        and not request.refused
        and not _flaw(request, output, vocabulary, claims)
    ]


def _pairs(transcript: Transcript) -> list[tuple[Request, Output]]:
    requests = transcript.requests
    answered = (output for output in transcript.outputs if not output.unanswered)
    return [(requests[o.request], o) for o in answered if 0 <= o.request < len(requests)]


def _flaw(request: Request, output: Output, vocabulary: Vocabulary, claims: Claims) -> _Flaw | None:
    if output.error or (output.refusal or "").partition(":")[0] in _ERRORS_THAT_ARE_NO_REFUSAL:
        return (
            "refusal.error",
            f"adding it raised {output.error or output.refusal}, which is no refusal",
        )
    if request.refused:
        dismissed = output.finish_reason in _DISMISSALS and not (output.tokens or output.text)
        if output.refusal is None and not dismissed:
            return "refusal.missing", "it should have been refused, and was not"
        return None
    # The engine may refuse a request that needs a capability which its backend does not declare.
    undeclared = request.refusable(claims.capabilities)
    if output.refusal is not None:
        return (
            None
            if undeclared
            else ("refusal.unexpected", f"a valid request was refused: {output.refusal}")
        )
    if output.prompt_logprobs is None and Capability.PROMPT_LOGPROBS in undeclared:
        request = request.without("prompt_logprobs")  # The check `ignored` reports this.
    return (
        _wrong_prompt("prompt", output.prompt, request.prompt)
        or _wrong_prompt("encoder prompt", output.encoder_prompt, request.encoder_prompt)
        or _wrong_abort(request, output)
        or _wrong_result(request, output, vocabulary)
        or _wrong_prompt_logprobs(request, output, vocabulary)
    )


def _wrong_prompt(
    name: str, got: tuple[int, ...] | None, sent: tuple[int, ...] | None
) -> _Flaw | None:
    if got is None or sent is None or got == sent:
        return None
    shorter = min(len(got), len(sent))
    at = next((index for index in range(shorter) if got[index] != sent[index]), shorter)
    return "prompt", (
        f"the {name} has {len(got)} ids for {len(sent)}, and from index {at} reads "
        f"{list(got[at : at + 8])} for {list(sent[at : at + 8])}"
    )


def _wrong_abort(request: Request, output: Output) -> _Flaw | None:
    if output.aborted is None:
        return None
    if request.aborted_at is None or output.aborted < request.aborted_at:
        return "output.abort", f"it was aborted at step {output.aborted}, and nobody asked for that"
    if any(step >= output.aborted for step in output.token_steps):
        return "output.abort", f"tokens kept coming after the abort at step {output.aborted}"
    return None


def _wrong_result(request: Request, output: Output, vocabulary: Vocabulary) -> _Flaw | None:
    if output.vector is not None:
        whole = output.vector and all(map(math.isfinite, output.vector))
        return None if whole else ("vector.invalid", "the result is empty, NaN or infinite")
    if output.aborted is None and not output.tokens:
        return "output.missing", "the engine returned nothing"
    return _wrong_logprobs(output.tokens, output.logprobs or (), request.logprobs, vocabulary)


def _wrong_prompt_logprobs(
    request: Request, output: Output, vocabulary: Vocabulary
) -> _Flaw | None:
    steps, count = output.prompt_logprobs or (), request.prompt_logprobs
    if not output.tokens:
        return None
    if count is not None and (not steps or steps[0]):
        return (
            "output.malformed",
            "the prompt's logprobs are missing, or do not start with an empty entry",
        )
    flaw = _wrong_logprobs(request.prompt[1:] if steps else (), steps[1:], count, vocabulary)
    if not flaw:
        return None
    code, text = flaw
    return code, f"in the prompt after its first token, {text}"


def _wrong_logprobs(
    tokens: Sequence[int],
    steps: Sequence[dict[int, float]],
    count: int | None,
    vocabulary: Vocabulary,
) -> _Flaw | None:
    for token in (*tokens, *(token for step in steps for token in step)):
        if not 0 <= token < vocabulary.size:
            return "output.malformed", f"id {token} is outside the vocabulary of {vocabulary.size}"
    if count is None:
        return ("output.malformed", "logprobs came back unasked") if any(steps) else None
    if len(steps) != len(tokens):
        return "output.malformed", f"there are logprobs for {len(steps)} of {len(tokens)} tokens"
    for position, (token, step) in enumerate(zip(tokens, steps, strict=True)):
        if not all(value <= HIGHEST_LOGPROB for value in step.values()):
            return "logprob.invalid", f"a logprob of token {position} is NaN or above zero"
        if token not in step:
            return (
                "output.malformed",
                f"token {position} ({token}) is missing from its own logprobs",
            )
        if not count <= len(step) <= count + 1:
            return (
                "output.malformed",
                f"token {position} has {len(step)} logprobs, and {count} were asked for",
            )
    return None
