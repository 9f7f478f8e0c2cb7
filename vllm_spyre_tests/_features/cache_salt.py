"""`cache_salt`: requests share blocks of the prefix cache only if they have the same salt."""

from collections import Counter
from typing import Any

from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._features.base import Feature, RandomRequest
from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._vllm.hooks import HttpCall, OfflineCall


@check(codes=["isolation"], area="scheduler")
def isolation(evidence: Evidence) -> Result | None:
    """The first request with a `cache_salt` finds nothing in the cache, and nor does a request
    with `skip_reading_prefix_cache`.
    """
    result = Result()
    samples = Counter(
        (r.phase, r.cache_salt) for r in evidence.transcript.requests for _ in range(r.n)
    )
    for answer in evidence.answers:
        request, output = answer.request, answer.output
        # Two in one phase may share blocks.
        is_new = output.new_salt and samples[request.phase, request.cache_salt] == 1
        if not ((is_new or request.skip_reading_prefix_cache) and output.prefill_steps):
            continue  # Over HTTP, no steps are known.
        # A count of 0 proves nothing if the kit could not read the cache hits.
        if not output.cached_tokens and (blind := evidence.blind_to("scheduler", "cache_hits")):
            return blind
        result.tokens += len(request.prompt)
        if output.cached_tokens:
            cause = "its cache_salt is new" if is_new else "it has skip_reading_prefix_cache"
            text = f"{cause}, and {output.cached_tokens} tokens came from the cache"
            result.fail(output, "isolation", text)
    return result if result.tokens else None


class CacheSalt(Feature):
    """A request may have a salt."""

    checks = (isolation,)

    def offline(self, request: Request, call: OfflineCall) -> None:
        if request.cache_salt:
            call.prompt_keys["cache_salt"] = request.cache_salt

    def http(self, request: Request, call: HttpCall) -> None:
        if request.cache_salt:
            call.params["cache_salt"] = request.cache_salt

    def random_fields(self, request: RandomRequest) -> dict[str, Any]:
        draw = request.random
        if Capability.PREFIX_CACHING in request.spec.capabilities and draw.random() < 0.15:
            # Half of the requests share the salt 0, and the others get a new one.
            return {"cache_salt": f"salt {draw.choice([0, draw.getrandbits(31)])}"}
        return {}
