"""For structured output, the check `grammar` holds an answer's text to its constraint, and `pick`
judges the choice of each token.

A greedy token must be the likeliest one that the grammar allows. A sampled token is replayed from
its seed, or must pass `top_k`, `top_p` and `min_p`. Its distribution is not tested.

A regex may have 100,000 parts, with its counted repeats written out, and matching one output may
take 2 s of processor time. A scenario file with an invalid or oversized constraint is refused. A
test is inconclusive if its stored transcript has such a constraint, or if a match runs out of time.
A schema's `$ref` is never fetched.
"""

# Under a grammar, the logprobs of the legal tokens are compared with one another, and the picked
# token must beat each token that is surely legal. A token is surely legal if the engine's mask left
# it a logprob, or if every grammar library would allow it.

# Every library allows printable ASCII that fits a choice, a regex, `json_object`, or a schema of
# plain types, enums, arrays and properties.

import re
from collections.abc import Sequence

from referencing.exceptions import Unresolvable

from vllm_spyre_tests._features.base import Feature
from vllm_spyre_tests._judge.constraints import MATCH_SECONDS, cpu_time_limit, violation
from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.endings import endings
from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.constraints import problem_with
from vllm_spyre_tests._records.findings import Finding
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import Transcript
from vllm_spyre_tests._records.verdicts import Diagnosis
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._vllm.hooks import HttpCall, OfflineCall


@check(codes=["constraint"])
def grammar(evidence: Evidence) -> Result | None:
    """Structured output obeys its constraint. An output that was cut short is the start of one that
    obeys it.
    """
    result, applies = Result(), False
    # This holds why each constraint cannot be judged, so one that timed out is not tried again.
    obstacles: dict[str, str | None] = {}
    for answer in evidence.answers:
        request, output = answer.request, answer.output
        if not (request.constraint and answer.expected):
            continue
        applies, key = True, request.constraint.model_dump_json()
        if key not in obstacles:
            obstacles[key] = problem_with(request.constraint)
        if obstacles[key]:
            continue
        # The text must be complete if EOS ended it, but not if one of the request's stops did.
        by_own_stop = any(e.reason == "stop" for e in endings(answer, eos=()))
        whole = output.finish_reason == "stop" and not by_own_stop
        try:
            with cpu_time_limit():
                broken = violation(request.constraint, output.text, whole)
        except TimeoutError:
            obstacles[key] = (
                f"constraint takes over {MATCH_SECONDS:g} s to match: its regex backtracks"
            )
        except (RecursionError, MemoryError, Unresolvable, re.error) as error:
            obstacles[key] = f"constraint cannot be applied: {error!r:.200}"
        else:
            result.tokens += len(output.tokens)
            if broken:
                result.fail(output, "constraint", f"{output.text!r} {broken}")
    if (reason := next(filter(None, obstacles.values()), None)) and not result.findings:
        return Result(reason=f"a {reason}")
    return result if applies else None


class StructuredOutput(Feature):
    """A request may have one constraint."""

    checks = (grammar,)

    def offline(self, request: Request, call: OfflineCall) -> None:
        if not request.constraint:
            return
        from vllm import sampling_params as vllm

        kind = request.constraint.for_vllm()
        if hasattr(vllm, "StructuredOutputsParams"):
            call.params["structured_outputs"] = vllm.StructuredOutputsParams(**kind)
        else:
            call.params["guided_decoding"] = vllm.GuidedDecodingParams(**kind)

    def http(self, request: Request, call: HttpCall) -> None:
        if request.constraint:
            call.params["structured_outputs"] = request.constraint.for_vllm()

    def diagnose(self, transcript: Transcript, first: Finding) -> Diagnosis | None:
        if first.request is None or not transcript.requests[first.request].constraint:
            return None
        has_an_error = any(o.finish_reason == "error" for o in transcript.samples(first.request))
        if first.kind != "length" or not has_an_error:
            return None
        because = (
            "vLLM ends a request with an error if its grammar's mask let a wrong token through"
        )
        return Diagnosis(area="sampler", evidence=(because,))

    def why_invalid(self, request: Request, spec: EngineSpec, reference: Reference) -> str | None:
        return problem_with(request.constraint) if request.constraint else None

    def fits_in_a_script(self, spec: EngineSpec, requests: Sequence[Request]) -> bool:
        return not any(request.constraint for request in requests)
