"""The sampler's view of each step of an answer, worked out once for all the checks."""

import math
import weakref
from dataclasses import replace

from vllm_spyre_tests._judge.evidence import Answer, Evidence, Step
from vllm_spyre_tests._judge.sampler import Choice, choose

_known: weakref.WeakKeyDictionary[Answer, list[Choice]] = weakref.WeakKeyDictionary()


def choices(evidence: Evidence, answer: Answer) -> list[Choice]:
    if answer not in _known:
        _known[answer] = [_choice(evidence, answer, step) for step in answer.steps]
    return _known[answer]


def _choice(evidence: Evidence, answer: Answer, step: Step) -> Choice:
    choice = choose(answer, step, evidence.vocabulary.eos, evidence.claims.min_p_last)
    limits, right = evidence.limits, step.expected.logprobs
    if limits.probability and not (
        limits.logprob or step.reported or answer.request.changes_logits
    ):
        # Only probabilities are promised, so they decide what a tie is.
        lead = math.exp(right[choice.pick]) - math.exp(right[step.token])
        if step.token in step.expected.top(5) and lead <= 2 * limits.probability:
            return replace(choice, allowed=True)
    return choice
