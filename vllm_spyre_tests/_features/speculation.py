"""Speculative decoding, which is set for the whole engine, and not in a request.

The reference is Hugging Face's model, for which the kit builds the same drafter as the engine's.
"""

import math
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from vllm_spyre_tests._base.options import EngineOptions
from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._features.base import Feature
from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Answer, Evidence, Result
from vllm_spyre_tests._models import drafters
from vllm_spyre_tests._plan.spec import Choice, EngineSpec
from vllm_spyre_tests._records.support import MatrixRow
from vllm_spyre_tests._records.transcripts import Output, Transcript

_MIN_DRAFTABLE_TOKENS = 32
"""`draft.missing` needs this many tokens that the reference drafts. It fails only if the engine
drafts under half of them, since an engine may cut a draft short at a limit.
"""


@check(codes=["draft.rejected", "draft.accepted", "draft.missing"], area="drafter", noisy=True)
def drafts(evidence: Evidence) -> Result | None:
    """A draft is accepted exactly as far as the reference's drafter gets the tokens right.

    A broken drafter changes no token and only costs time, so no other check sees it. This one looks
    at the greedy requests of an offline engine.
    """
    result, draftable, taken = Result(), 0, 0
    excused = _steps_near_max_model_len(evidence.transcript)
    for answer in evidence.answers:
        for start, leads in (answer.expected.leads if answer.expected else {}).items():
            if answer.output.step_of(start) in excused:
                continue
            drafted = leads[: answer.output.drafts.get(start, 0)]
            draftable, taken = draftable + len(leads), taken + len(drafted)
            _judge_draft(answer, start, drafted, result)
    if draftable >= _MIN_DRAFTABLE_TOKENS and 2 * taken < draftable:
        text = f"the engine drafted {taken} of the {draftable} tokens that the reference drafts"
        result.fail(None, "draft.missing", text)
    return result if result.tokens or result.findings else None


def _steps_near_max_model_len(transcript: Transcript) -> set[int]:
    """Return the steps whose drafts are not judged. If one request has no room for a draft, vLLM
    gives the whole batch drafts of zeros.
    """
    last = (transcript.bounds.context if transcript.bounds else math.inf) - 2 * drafters.LENGTH
    return {
        step + later
        for output in transcript.outputs
        for at, step in enumerate(output.token_steps)
        if len(transcript.requests[output.request].prompt) + at >= last
        for later in (0, 1)  # a draft is made in one step, and verified in the next
    }


def _judge_draft(answer: Answer, start: int, leads: Sequence[float], result: Result) -> None:
    """Check which tokens of one draft were accepted. A lead is the margin by which the reference's
    drafter prefers the output's token to any other, and one within rounding is not judged.

    A token was accepted if the next came in the same step, since a step ends with a token of the
    model's own. So the output's last token cannot be judged.
    """
    output = answer.output
    for at, lead in enumerate(leads[: len(output.tokens) - 1 - start], start):
        accepted = output.step_of(at + 1) == output.step_of(at)
        if abs(lead) > 2 * answer.steps[at].worst_logprob_bound:
            result.tokens += 1
            where = f"token {at - start + 1} of a draft"
            if accepted and lead < 0:
                text = f"{where} was accepted, and the reference's drafter proposes another"
                result.fail(output, "draft.accepted", text, at)
            elif lead > 0 and not accepted:
                text = f"{where} was rejected, and the reference's drafter proposes the right one"
                result.fail(output, "draft.rejected", text, at)
        if not accepted:
            return


class Speculation(Feature):
    """A test asks for speculative decoding with `vllm_engine(speculation=...)`."""

    checks = (drafts,)
    markers: Mapping[str, str] = {"speculative": "speculative decoding"}
    rows = (
        MatrixRow(
            name=Capability.SPECULATION,
            error_words=r"spec(ulat\w*|.decod\w*)|draft\w*|ngram|eagle",
            per_request=True,
        ),
    )

    def capability_in_use(self, spec: EngineSpec) -> Capability | None:
        asked = spec.options.speculation or spec.model.engine_args.get("speculative_config")
        return Capability.SPECULATION if asked else None

    def choices(self, spec: EngineSpec) -> Iterator[Choice]:
        why_not = spec.why_no(Capability.SPECULATION)
        # A draft model is a copy of the model with another `rope_theta`. vLLM would take that of
        # many a model with experts for a head that predicts several tokens.
        setup, checkpoint = spec.setup, spec.checkpoint
        cannot_be_copied = (
            checkpoint.quantized or checkpoint.experts or setup.multimodal or setup.recurrent
        )
        no_copy = "the kit makes a draft model only of a plain generated model"
        for drafter, reason in {
            "ngram": why_not,
            "draft_model": why_not or no_copy * (cannot_be_copied or not spec.is_generated),
        }.items():
            yield Choice(
                factor="speculation",
                value=drafter,
                options={"speculation": drafter},
                mark="speculative",
                why_not=reason,
                excludes={"parallel": "vLLM drafts only on an engine with one stage and one copy"},
            )

    def engine_arguments(self, spec: EngineSpec) -> dict[str, Any]:
        if not (method := spec.options.speculation):
            return {}
        config: dict[str, Any] = {"method": method, "num_speculative_tokens": drafters.LENGTH}
        if method == "ngram":
            config |= {"prompt_lookup_min": 1, "prompt_lookup_max": drafters.LENGTH}
        else:
            make = drafters.eagle_head if method == "eagle" else drafters.draft_model
            config["model"] = str(make(spec.folder))
        return {"speculative_config": config}

    def facts(self, config: Any) -> dict[str, Any]:
        return {"speculates": config.speculative_config is not None}

    def claims(self, spec: EngineSpec) -> dict[str, Any]:
        """Drafts are judged only if the reference can build the same drafter as the engine."""
        model = spec.model
        reference_may_differ = (
            spec.checkpoint.quantized or model.reference or model.trust_remote_code
        )
        is_the_users = "speculative_config" in model.engine_args
        if reference_may_differ or is_the_users or Capability.SPECULATION not in spec.capabilities:
            return {}
        return {"drafter": spec.options.speculation}

    def took_effect(self, transcript: Transcript, output: Output) -> Collection[str]:
        """A server, which gives no `bounds`, counts drafts only for all requests together."""
        counts = None if transcript.bounds else transcript.counts
        return ["speculation"] if output.drafts or (counts and counts.drafted_tokens) else []

    def unsupported_fields(self, spec: EngineSpec) -> Collection[str]:
        return ("min_p", "logit_bias") if self.capability_in_use(spec) else ()

    def expected_facts(self, spec: EngineSpec) -> dict[str, Any]:
        return {"speculates": bool(self.capability_in_use(spec))}

    def engines_to_fuzz(self, spec: EngineSpec, draw: random.Random) -> Iterator[EngineOptions]:
        if Capability.SPECULATION in spec.capabilities:
            yield EngineOptions(speculation="ngram")
            yield EngineOptions(speculation="draft_model")
