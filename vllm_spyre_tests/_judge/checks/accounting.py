"""vLLM's own metrics agree with the requests and outputs that the kit recorded.

The check applies to the kit's own servers, and offline with `disable_log_stats = false`, if no
request is aborted. A plugin that pads each prompt to whole chunks may count as cache hits only the
chunks that it skipped.
"""

import math
from collections import Counter
from collections.abc import Iterator

from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._records.transcripts import METRICS, Bounds, Counts, Transcript


@check(codes=["metrics"], area="metrics")
def accounting(evidence: Evidence) -> Result | None:
    """Compare the counts, unless a request was aborted: vLLM's versions count those differently."""
    transcript, counts = evidence.transcript, evidence.transcript.counts
    tokens = sum(len(output.tokens) for output in transcript.outputs)
    if not tokens or any(out.aborted is not None for out in transcript.outputs):
        return None
    if not counts:
        return evidence.blind_to("metrics")
    result = Result(tokens=tokens)
    caches = Capability.PREFIX_CACHING in evidence.claims.capabilities
    for metric, name, counted, low, high in _ranges(transcript, counts, caches):
        if not low <= counted <= high:
            right = low if low == high else f"{low} to {high}"
            way = f"too {'few' if counted < low else 'many'} {name}"
            text = f"the metrics count {counted} {name}, and the transcript has {right} ({way})"
            nearest = low if counted < low else high
            result.fail(None, "metrics", text, words=metric, got=counted, expected=nearest)
    return result


def _ranges(
    transcript: Transcript, counts: Counts, caches: bool
) -> Iterator[tuple[str, str, int, int, int]]:
    """Yield each count's metric, its name in words, its value, and its lower and upper bound."""

    def count(name: str, low: int, high: int) -> tuple[str, str, int, int, int]:
        return METRICS[name], name.replace("_", " "), getattr(counts, name), low, high

    outputs = [output for output in transcript.outputs if output.tokens]
    lengths = [len(transcript.requests[output.request].prompt) for output in outputs]
    generated = sum(len(output.tokens) for output in outputs)
    reasons = Counter(output.finish_reason or "" for output in outputs)
    yield count("generated_tokens", generated, generated)
    for reason in sorted({*reasons, *counts.finished}):
        name, ended = f"requests that ended by {reason!r}", reasons[reason]
        yield METRICS["finished"], name, counts.finished.get(reason, 0), ended, ended
    if counts.preemptions or any(step.preempted for step in transcript.steps):
        return  # A prompt that is computed again may be counted again.
    yield count("prompt_tokens", sum(lengths), sum(lengths))
    if not caches:
        yield count("cache_hits", 0, 0)
        return
    asked = [transcript.requests[output.request] for output in outputs]
    # vLLM may skip the cache for a request that asks for prompt logprobs.
    reading = (r for r in asked if r.prompt_logprobs is None and not r.skip_reading_prefix_cache)
    looked_up = sum(len(request.prompt) for request in reading)
    yield count("cache_queries", looked_up, sum(lengths))
    single_samples = all(request.n == 1 for request in transcript.requests)
    if (
        transcript.bounds  # only an offline engine has them
        and single_samples
        and not transcript.unreadable.keys() & {"scheduler", "cache_hits"}
    ):
        # A plugin may not count cached tokens that it computes again. They are at most one chunk
        # (`max_num_batched_tokens`) for each request.
        cached = [min(out.cached_tokens, n) for out, n in zip(outputs, lengths, strict=True)]
        chunk = transcript.bounds.tokens
        most = sum(cached)
        if transcript.bounds.pads_by_blocks:
            pairs = zip(cached, lengths, strict=True)
            most = sum(_in_whole_chunks(hit, length, transcript.bounds) for hit, length in pairs)
        yield count("cache_hits", sum(max(0, n - chunk) for n in cached), most)
    else:
        yield count("cache_hits", 0, sum(lengths))


def _in_whole_chunks(cached: int, length: int, bounds: Bounds) -> int:
    """Return the cached tokens that fill chunks, if whole blocks in front pad the prompt to chunks."""
    padding = -math.ceil(length / bounds.block) * bounds.block % bounds.tokens
    return max(0, cached - (padding + cached) % bounds.tokens)
