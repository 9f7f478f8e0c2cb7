"""Prompt logprobs and adapters: what the judge makes of them, and of a backend that lacks them."""

import json

import pytest

from tests import honest
from vllm_spyre_tests import Adapter, Capability, Output, Request, UsageError
from vllm_spyre_tests._base import files
from vllm_spyre_tests._config.settings import Options, Settings
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._features.lora import folder_of
from vllm_spyre_tests._models import contents, locate
from vllm_spyre_tests._plan.planning import plan
from vllm_spyre_tests._records.expected import Query
from vllm_spyre_tests._records.scenarios import Scenario
from vllm_spyre_tests._vllm.arguments import engine_arguments

DECLARED = honest.FLOAT32.but(capabilities=[Capability.RAW_LOGPROBS, Capability.PROMPT_LOGPROBS])


@pytest.fixture
def right(tiny):
    """An answer whose prompt has its two likeliest logprobs, and its own."""
    plain = honest.transcript(tiny)
    prompt = plain.requests[0].prompt
    (expected,) = tiny.expect([Query(request=Request(prompt[:1]), tokens=prompt[1:])])
    steps = [
        {listed: step.logprobs[listed] for listed in (token, *step.top(2))}
        for token, step in zip(prompt[1:], expected.tokens, strict=True)
    ]
    return honest.spoiled(honest.asking(plain, prompt_logprobs=2), prompt_logprobs=[{}, *steps])


def test_a_prompts_logprobs_are_judged_token_by_token(tiny, right):
    verdict = honest.verdict(tiny, right, claims=DECLARED)
    assert (verdict.outcome, verdict.tokens_checked) == ("passed", 8 + 14)
    steps = list(right[0].prompt_logprobs)
    steps[5] = {token: value + 0.01 for token, value in steps[5].items()}
    verdict = honest.verdict(tiny, honest.spoiled(right, prompt_logprobs=steps), claims=DECLARED)
    assert "request 0, prompt token 5: the logprob" in verdict.message
    assert [c.name for c in verdict.checks if c.answer == "fails"] == ["prompt_logprobs"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda steps: None, "missing"),
        (lambda steps: steps[1:], "do not start with an empty entry"),
        (lambda steps: steps[:-1], "logprobs for 13 of 14 tokens"),
        (lambda steps: [{}, *steps[2:], steps[1]], "missing from its own logprobs"),
    ],
)
def test_a_prompts_logprobs_must_be_whole(tiny, right, spoil, cause):
    wrong = honest.spoiled(right, prompt_logprobs=spoil(right[0].prompt_logprobs))
    verdict = honest.verdict(tiny, wrong, claims=DECLARED)
    assert verdict.outcome == "failed"
    assert cause in verdict.message


def test_a_prompts_logprobs_must_be_asked_for(tiny, right):
    assert "unasked" in honest.verdict(tiny, honest.asking(right, prompt_logprobs=None)).message


@pytest.mark.parametrize(
    ("feature", "said"),
    [
        ({"prompt_logprobs": 2}, "ignored prompt_logprobs"),
        ({"adapter": Adapter(seed=0)}, "ignored the adapter"),
    ],
)
def test_an_undeclared_feature_may_be_refused_and_is_not_ignored_in_silence(tiny, feature, said):
    plain = honest.transcript(tiny)
    ignoring = honest.verdict(tiny, honest.asking(plain, **feature))
    assert ignoring.inconclusive
    assert said in ignoring.message

    refusing = plain.but(
        requests=[*plain.requests, plain.requests[0].but(**feature)],
        outputs=[*plain.outputs, Output(request=1, refusal="ValueError: not here")],
    )
    assert honest.verdict(tiny, refusing).outcome == "passed"
    declared = DECLARED.but(capabilities=[*DECLARED.capabilities, Capability.LORA])
    assert honest.verdict(tiny, refusing, claims=declared).findings == ("refusal",)


def test_a_seeded_adapter_keeps_the_bytes_that_stored_transcripts_need():
    folder = folder_of(Adapter(seed=0), locate.fetch("tiny-llama", None, None))
    assert Adapter(folder=str(folder)).fingerprint[:16] == "379f37cc49e914b8"


def test_a_scenarios_adapter_is_found_beside_it_and_must_not_change(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/adapter_config.json").write_text('{"r": 24}')
    (tmp_path / "mine/adapter_model.safetensors").write_bytes(b"before")
    request = {"prompt": [1], "adapter": {"folder": "mine"}}
    (tmp_path / "s.json").write_text(json.dumps({"format": 1, "requests": [request]}))
    adapter = files.load(Scenario, tmp_path / "s.json", "scenario").requests[0].adapter
    assert adapter.folder == str(tmp_path / "mine")
    config = 'models = [{ id = "tiny-llama", adapters = ["mine"], engine_args.enable_lora = true }]'
    (tmp_path / "vllm-spyre-tests.toml").write_text(config)
    spec = plan(Settings(Options(), tmp_path), FEATURES)[0]
    assert engine_arguments(spec)["max_lora_rank"] == 32
    (tmp_path / "mine/adapter_model.safetensors").write_bytes(b"after")
    with pytest.raises(UsageError, match="differs from the one recorded"):
        folder_of(adapter, tmp_path)


def test_a_configured_adapter_that_is_missing_is_named(tmp_path):
    text = 'models = [{ id = "tiny-llama", adapters = ["./absent"] }]'
    (tmp_path / "vllm-spyre-tests.toml").write_text(text)
    with pytest.raises(UsageError, match=r"absent/adapter_config\.json: cannot read"):
        plan(Settings(Options(), tmp_path), FEATURES)


def test_the_bound_on_a_models_cache():
    folder = locate.fetch("tiny-qwen3", None, None, weights=False)
    assert contents.float32_cache_size(folder, 10) == 2 * 4 * 2 * (2 * 64) * 10


def test_an_undeclared_adapter_that_changes_the_answer_is_no_pass(tiny):
    changed = honest.shifted(honest.transcript(tiny), 0.5)
    verdict = honest.verdict(tiny, honest.asking(changed, adapter=Adapter(seed=0)))
    assert verdict.inconclusive
    assert "declare LORA" in verdict.message
