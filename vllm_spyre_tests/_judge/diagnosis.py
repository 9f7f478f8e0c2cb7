"""The diagnosis names the area of the engine that a failure points at, if the checks show one.

- Model arithmetic: raw logprobs are wrong for a request with no settings, or a pooled result is.
- Sampler: the logprobs are right but a token or the distribution of sampled tokens is not, or all
  is right without the sampling settings.
- Scheduler: the tokens are right, and the steps or the use of blocks are not.
- Detokeniser, drafter, compiler, clean-up and metrics: the tokens are right, and only the text, the
  drafts, a late compilation, what is kept of ended requests, or a count is wrong.
- Request handling: no token is wrong, but a refusal, an ending, a prompt or a server's reply is.
- Deployment and control calls (such as `sleep`): all was right until a KV cache was loaded or a
  call was made, or the wrong rank or engine did the work.
- Start-up and interface: the engine does not start as asked, its logprobs are wrong only when the
  weights are saved in another way, or the plugin does not fit vLLM.
- Cannot tell: anything else.

A crash or a hang gets the area of the code in which it happened. That may also be the model runner,
which includes the worker and the model's own code.
"""

import re
from collections.abc import Iterator, Sequence

from vllm_spyre_tests._base.terms import Shapes
from vllm_spyre_tests._judge.declaring import AREAS, area_of
from vllm_spyre_tests._judge.hooks import JudgeHooks
from vllm_spyre_tests._records.crashes import Crash
from vllm_spyre_tests._records.findings import CRASHES, DIRECTIONS, Finding
from vllm_spyre_tests._records.locations import Area
from vllm_spyre_tests._records.transcripts import Output, Transcript
from vllm_spyre_tests._records.verdicts import Diagnosis, Judgement, Limits

_REASON_IF_ONLY_AREA = {
    "scheduler": "the tokens are right, and the steps or the use of blocks are not",
    "detokeniser": "the ids are right, and the text is not",
    "drafter": "the tokens are right, and the drafts are not",
    "compiler": "the tokens are right, and warm-up has left out a graph that they needed",
    "request handling": "no token is wrong, but how a request is taken, ended or answered is",
    "clean-up": "the tokens are right, and something is kept of requests that have ended",
    "deployment": "the tokens are right, and the work was not done where it should be",
    "control calls": "the tokens are right, and a call did not do what it should",
    "metrics": "the tokens are right, and the counts of them are not",
}
_AREA_OF_MODULE: dict[str, Area] = {
    r"^(torch\._inductor|torch\._dynamo\.(?!eval_frame)|triton\.|torch_sendnn\.)": "compiler",
    r"\.sample\.|sampler|logits_processor$": "sampler",
    r"\.v1\.core\.|scheduler": "scheduler",
    r"detokenizer": "detokeniser",
    r"\.spec_decode\.": "drafter",
    r"\.metrics\.|stats_logger": "metrics",
    r"\.(worker|model_executor|attention)\.|model_runner|worker$": "model runner",
    r"\.entrypoints\.|(input|output)_processor|\.platform$": "request handling",
}
"""The area of a crash or a hang, by the innermost module of its stack that one of these matches."""


def diagnose(
    judgement: Judgement, shapes: Shapes, limits: Limits, features: Sequence[JudgeHooks]
) -> Diagnosis:
    transcript = judgement.transcript
    area, because = _area(transcript, judgement, features)
    if area == "sampler" and not limits.logprob:
        area, because = (
            "cannot tell",
            "a limit on probability does not show that logprobs are right",
        )
    evidence = [because]
    first = judgement.findings[0]
    for output in transcript.outputs:
        if (output.request, output.sample) == (first.request, first.sample):
            if first.position is not None:
                evidence += _describe_position(transcript, output, first.position, shapes)
                evidence += _describe_batch(transcript, output, first.position)
            break
    return Diagnosis(area=area, evidence=tuple(evidence))


def _area(
    transcript: Transcript, judgement: Judgement, features: Sequence[JudgeHooks]
) -> tuple[Area, str]:
    """Return the area of the fault, and the reason for naming it."""
    # A finding is one thing that is wrong, and its kind is its code up to the dot.
    kinds = {finding.kind for finding in judgement.findings}
    # These requests had their logprobs or pooled results compared with Hugging Face's.
    measured = {trace.request for trace in judgement.traces if trace.errors}

    def plain(finding: Finding) -> bool:
        requests = transcript.requests
        asked = requests if finding.request is None else [requests[finding.request]]
        return not any(request.changes_logits for request in asked)

    if judgement.findings[0].code in DIRECTIONS:  # One part of the model acts as if scaled.
        return "model arithmetic", "each error is within the noise, and together they point one way"
    if suspects := [d for f in features if (d := f.diagnose(transcript, judgement.findings[0]))]:
        first = min(suspects, key=lambda diagnosis: AREAS.index(diagnosis.area))
        return first.area, first.evidence[0]
    if "vector" in kinds:
        return "model arithmetic", "the result differs, and pooling has no sampler"
    wrong = [finding for finding in judgement.findings if finding.kind == "logprob"]
    if wrong:
        if any(map(plain, wrong)):
            return "model arithmetic", "raw logprobs are wrong for a request with no settings"
        return "cannot tell", "logprobs are wrong, but only where settings may have changed them"
    if any(f.kind == "token" and f.request in measured for f in judgement.findings):
        return "sampler", "the logprobs are right up to and including the wrong token"
    if kinds == {"distribution"} and measured:
        return "sampler", "the logprobs are right, and the draws are not"
    if (crash := transcript.crash) and (broken := _area_of_a_crash(crash)):
        return broken
    if {finding.code for finding in judgement.findings} == {"output.malformed"} and measured:
        if transcript.bounds:  # The engine is offline, so no server has reformatted the logprobs.
            return "sampler", "the logprobs are right, and their number or their ranks are not"
        return "request handling", "the logprobs are right, and the server's form of them is not"
    area, *others = {area_of(finding.code) for finding in judgement.findings}
    if not (others or kinds & {"token", "distribution"} or area == "cannot tell"):
        return area, _REASON_IF_ONLY_AREA.get(
            area, f"nothing is wrong but {', '.join(sorted(kinds))}"
        )
    if kinds <= {*CRASHES}:
        return "cannot tell", "the engine left no stack that shows which part broke down"
    return "cannot tell", f"the findings ({', '.join(sorted(kinds))}) fit more than one area"


def _area_of_a_crash(crash: Crash) -> tuple[Area, str] | None:
    for module in crash.modules:
        for pattern, area in _AREA_OF_MODULE.items():
            if re.search(pattern, module):
                verb = "it hangs in" if crash.kind == "hang" else "it broke down in"
                return area, f"{verb} {module}, though the cause may lie earlier"
    if crash.way in ("dropped", "stalled"):
        return "scheduler", "the engine keeps stepping, and does not schedule those requests"
    return None


def _describe_position(
    transcript: Transcript, output: Output, position: int, shapes: Shapes
) -> Iterator[str]:
    """Say whether the token came from prefill or decode, and if it is on a block or chunk edge."""
    length = len(transcript.requests[output.request].prompt)
    index = length + position - 1  # the input token whose logits gave the wrong one
    if position == 0:
        text = f"it first shows in prefill: {length} prompt tokens"
        if output.prefill_steps:
            text += f" in {len(output.prefill_steps)} step(s)"
        if output.cached_tokens:
            text += f", {output.cached_tokens} of them from the cache"
        yield text
    else:
        yield f"it first shows in decode: tokens before token {position} pass"
    edges = [
        f"the {side} of a {name} of {size}"
        for name, size in (("block", shapes.block), ("chunk", shapes.chunk))
        for side, offset in (("first", 0), ("last", size - 1))
        if index % size == offset
    ]
    where = f", {' and '.join(edges)}" if edges and index else ""
    yield f"the model was reading sequence position {index}{where}"


def _describe_batch(transcript: Transcript, output: Output, position: int) -> Iterator[str]:
    """Say which requests shared the token's step, and which had just joined or left."""
    if position >= len(output.token_steps):
        return
    step = output.token_steps[position]
    since = output.token_steps[position - 1] if position else step - 1
    others = [other for other in transcript.outputs if other is not output and other.token_steps]
    events = {
        "shared it": [o for o in others if step in o.token_steps],
        "had just joined": [o for o in others if since < o.token_steps[0] <= step],
        "had just left": [
            o for o in others if o.aborted is None and since <= o.token_steps[-1] < step
        ],
        "had just been aborted": [
            o for o in transcript.outputs if o.aborted is not None and since < o.aborted <= step
        ],
    }
    told = [f"{sorted({o.request for o in who})} {what}" for what, who in events.items() if who]
    company = f"requests {'; '.join(told)}" if told else "no other request ran"
    yield f"on the engine's step {step}, {company}"
