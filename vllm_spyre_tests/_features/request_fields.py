"""Fields of a request that only some versions of vLLM have, and that a plugin may refuse.

`engine.takes` tells a test whether the installed vLLM has a field. The support matrix lists all of
its fields, so a new one shows there as not tested.
"""

from vllm_spyre_tests._features.base import Feature
from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._vllm.hooks import Constructor, OfflineCall


@check(codes=["listed_ids"], area="sampler")
def listed_ids(evidence: Evidence) -> Result | None:
    """A request with `logprob_token_ids` gets the logprobs of those ids and of its own token."""
    result = Result()
    for answer in (answer for answer in evidence.answers if answer.request.logprob_token_ids):
        output, wanted = answer.output, set(answer.request.logprob_token_ids)
        result.tokens += len(output.tokens)
        for position, listed in enumerate(output.logprobs or ()):
            if listed.keys() != wanted | {output.tokens[position]}:
                text = f"it has logprobs for {sorted(listed)}, and asked for {sorted(wanted)}"
                result.fail(output, "listed_ids", text, position, got=tuple(listed))
                break
    return result if result.tokens else None


class RequestFields(Feature):
    """Most of these fields go to vLLM as they are, through `Request.sampling_params`."""

    checks = (listed_ids,)

    def offline(self, request: Request, call: OfflineCall) -> None:
        if request.repetition_detection:
            call.params["repetition_detection"] = Constructor(
                "vllm.sampling_params",
                "RepetitionDetectionParams",
                (),
                {str(name): size for name, size in request.repetition_detection.items()},
            )

    def why_invalid(self, request: Request, spec: EngineSpec, reference: Reference) -> str | None:
        if spec.server and (request.skip_reading_prefix_cache or not request.detokenize):
            return "a server takes neither detokenize nor skip_reading_prefix_cache"
        return None
