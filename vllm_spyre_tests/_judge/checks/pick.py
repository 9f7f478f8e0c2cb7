"""Each token is one that the request's settings and grammar pick, from the engine's own logits.

A greedy token is the best after masks, bias and penalties. A sampled one passes `top_k`, `top_p`
and `min_p`, and if the backend declares `SEEDED_REPLAY` (its sampler uses a seed as vLLM's does),
it is the very token that the seed draws.
"""

from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Answer, Evidence, Result, TokenStep
from vllm_spyre_tests._judge.sampler import choices


@check(codes=["token.pick"], area="sampler", noisy=True)
def pick(evidence: Evidence) -> Result | None:
    result, applies = Result(), False
    for answer in (answer for answer in evidence.answers if not answer.request.beam_search):
        for step, choice in zip(answer.steps, choices(evidence, answer), strict=True):
            # A step is decisive if some token would have been wrong. A sampled step at which any
            # token could be right is left to the check `draws`, which tests the distribution.
            applies = applies or not choice.draw or choice.decisive
            if choice.decisive:
                result.tokens += 1
            if not choice.allowed:
                text = _complaint(answer, step) + evidence.explain(answer, step, choice.pick)
                result.fail(answer.output, "token.pick", text, step.position)
    return result if applies else None


def _complaint(answer: Answer, step: TokenStep) -> str:
    if answer.request.constraint:
        return "this is not the token that the request's settings pick among the legal ones"
    if answer.request.changes_logits:
        return "this is not a token that the request's settings pick"
    whose = "engine's own" if step.reported else "model's"  # `reported` is the engine's logprobs
    return f"greedy decoding passed over the {whose} likeliest token"
