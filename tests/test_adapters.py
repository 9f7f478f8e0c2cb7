"""LoRA adapters: their files, and what the judge makes of a backend that lacks them."""

import json

import pytest

from tests import honest
from vllm_spyre_tests import Adapter, Capability, UsageError
from vllm_spyre_tests._base import files
from vllm_spyre_tests._config import Options, Settings
from vllm_spyre_tests._features import FEATURES, lora
from vllm_spyre_tests._models import locate
from vllm_spyre_tests._plan import plan
from vllm_spyre_tests._records import Scenario
from vllm_spyre_tests._session import read_settings
from vllm_spyre_tests._vllm import engine_arguments


@pytest.mark.long
def test_an_undeclared_adapter_may_be_refused_and_is_not_ignored_in_silence(tiny):
    plain, feature = honest.transcript(tiny), {"adapter": Adapter(seed=0)}
    ignoring = honest.verdict(tiny, honest.asking(plain, **feature))
    assert ignoring.inconclusive
    assert "ignored the adapter" in ignoring.message

    refusing = honest.with_a_refusal(plain, **feature)
    assert honest.verdict(tiny, refusing).outcome == "passed"
    declared = honest.FLOAT32.but(capabilities=[Capability.RAW_LOGPROBS, Capability.LORA])
    assert honest.verdict(tiny, refusing, claims=declared).findings == ("refusal",)


def test_a_seeded_adapter_keeps_the_bytes_that_stored_transcripts_need():
    folder = lora.folder_of(Adapter(seed=0), locate.fetch("tiny-llama", None, None))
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
        lora.folder_of(adapter, tmp_path)


def test_a_configured_adapter_that_is_missing_is_named(tmp_path):
    text = 'models = [{ id = "tiny-llama", adapters = ["./absent"] }]'
    (tmp_path / "vllm-spyre-tests.toml").write_text(text)
    with pytest.raises(UsageError, match=r"absent/adapter_config\.json: cannot read"):
        read_settings(Options(), tmp_path)


def test_an_undeclared_adapter_that_changes_the_answer_is_no_pass(tiny):
    changed = honest.shifted(honest.transcript(tiny), 0.5)
    verdict = honest.verdict(tiny, honest.asking(changed, adapter=Adapter(seed=0)))
    assert verdict.inconclusive
    assert "declare LORA" in verdict.message


def test_doctor_refuses_a_configured_adapter_that_is_missing(kit):
    kit.write("vllm-spyre-tests.toml", 'models = [{ id = "tiny-llama", adapters = ["./absent"] }]')
    result = kit("doctor")
    assert (result.code, "absent/adapter_config.json" in result.output) == (4, True)
