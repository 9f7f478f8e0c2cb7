"""No step does far more work than the same step of another round, as a late compilation would.

It must take ten times the processor time of its like, and half a second more. The finding names the
function in which the time went. A step that only waits is not seen, and neither is a model that
runs in other processes.
"""

from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._judge.registry import check

_TIMES, _SECONDS = 10, 0.5
"""A step must exceed its like by both. It is processor time, which other jobs hardly change."""


@check(codes=["work"], area="compiler")
def work(evidence: Evidence) -> Result | None:
    transcript = evidence.transcript
    if not any(request.measure == "work" for request in transcript.requests):
        return None
    rounds = [own.seconds for own in transcript.rounds]
    if not all(rounds):
        return Result(
            reason="the model runs in other processes, whose time the kit cannot split",
            unreadable="usage",
        )
    if len(rounds) < 2 or len(set(map(len, rounds))) > 1:
        return Result(reason="there are no two rounds with the same steps")
    result = Result(tokens=sum(len(output.tokens) for output in transcript.outputs))
    for step, seconds in enumerate(zip(*rounds, strict=True)):
        least, most = min(seconds), max(seconds)
        if result.over(None, most, max(_TIMES * least, least + _SECONDS)):
            worst = seconds.index(most)
            text = (
                f"step {step} of round {worst} took {most:.2f} s of processor time, "
                f"and {least:.2f} s in another round"
            )
            for place in transcript.rounds[worst].places.get(step) or [""]:
                result.fail(None, "work", text + (place and f". Much went in {place}"), words=place)
    return result
