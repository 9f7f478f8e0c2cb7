"""The first request with a `cache_salt` finds nothing in the cache."""

from collections import Counter

from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._judge.registry import check


@check(codes=["isolation"], area="scheduler")
def isolation(evidence: Evidence) -> Result | None:
    result = Result()
    samples = Counter(
        (r.phase, r.cache_salt) for r in evidence.transcript.requests for _ in range(r.n)
    )
    for answer in evidence.answers:
        request, output = answer.request, answer.output
        if not (output.new_salt and output.prefill_steps):
            continue
        if samples[request.phase, request.cache_salt] == 1:  # or they may share
            if not output.cached_tokens and (blind := evidence.blind_to("scheduler", "cache_hits")):
                return blind
            result.tokens += len(request.prompt)
            if output.cached_tokens:
                text = (
                    f"its cache_salt is new, and {output.cached_tokens} tokens came from the cache"
                )
                result.fail(output, "isolation", text)
    return result if result.tokens else None
