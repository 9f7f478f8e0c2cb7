"""What an engine holds does not grow with the number of requests that it has finished.

The check applies offline, to 4 or more phases (groups sent one after another) of 8 requests. No
container (a dict, list, set or deque) of the scheduler, the model runner or the plugin's modules
may grow in every phase. The check needs the model runner in the engine's own process, so with
several workers its answer is "cannot tell".
"""

import itertools

from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result


@check(codes=["growth"], area="clean-up")
def growth(evidence: Evidence) -> Result | None:
    """Find containers that grow in every phase. One that is sized to the batch stops growing."""
    transcript = evidence.transcript
    # `held` has the length of each container after each phase, by attribute path.
    if not transcript.held:
        return evidence.blind_to("containers")  # "cannot tell" if they were unreadable, or None
    result = Result(tokens=sum(len(output.tokens) for output in transcript.outputs))
    for path in transcript.held[-1]:
        sizes = [held[path] for held in transcript.held]
        if all(earlier < later for earlier, later in itertools.pairwise(sizes)):
            text = f"{path} grows with each phase of requests: {', '.join(map(str, sizes))} entries"
            result.fail(None, "growth", text, words=path)
    return result if result.findings else evidence.blind_to("containers") or result
