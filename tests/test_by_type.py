"""These tests cover which names mean a `tiny-TYPE`, what is generated, and what is refused."""

import json
import shutil
import subprocess
import sys

import pytest

from tests import honest
from vllm_spyre_tests import Request, UsageError
from vllm_spyre_tests._models import by_type, contents, locate
from vllm_spyre_tests._records import Query


@pytest.mark.parametrize(
    ("name", "model_type"),
    [
        ("tiny-gpt_neox", "gpt_neox"),
        ("tiny-gpt-neox", "gpt_neox"),
        ("tiny-granite4", "granitemoehybrid"),
        ("tiny-qwen3", None),
        ("tiny-nothing", None),
    ],
)
def test_names(name, model_type):
    assert locate.type_of(name) == model_type


def test_a_jobs_own_folder_comes_first(tmp_path):
    (tmp_path / "tiny-gpt2").mkdir()
    assert locate.type_of("tiny-gpt2", tmp_path) is None


@pytest.mark.long
def test_it_has_a_layer_of_each_type_and_no_default(references):
    locate.make([("tiny-gemma2", None), ("tiny-granite4", None)], None)
    gemma, granite = (contents.config(by_type.folder(t)) for t in ("gemma2", "granitemoehybrid"))
    assert gemma["layer_types"] == ["sliding_attention", "full_attention"]
    assert (gemma["sliding_window"], gemma["rms_norm_eps"]) == (48, 0.003)
    assert (len(set(granite["layer_types"])), granite["num_local_experts"]) == (2, 8)

    # The reference must read the soft cap, which transformers' default attention leaves out.
    capped = references.of("tiny-gemma2", None, "decoder", False)
    query = Query(request=Request(range(40, 60)), tokens=[1])
    both = (capped, capped.configured({"attn_logit_softcapping": 1e4}))
    one, other = (max(r.expect([query])[0].tokens[0].logprobs.values()) for r in both)
    assert abs(one - other) > 0.01


def test_a_type_that_cannot_be_made_is_refused_with_the_cause():
    with pytest.raises(UsageError, match="tiny-llama4 is unusable: the kit has no processor"):
        locate.fetch("tiny-llama4", None, None)


_FLAWS_WITH_OTHER_WEIGHTS = """
import json, sys, torch, transformers
from vllm_spyre_tests._models import sensitivity

def flaws(names, value):
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).eval()
    for name, tensor in model.state_dict().items():
        if any(part in name for part in names):
            tensor.fill_(value)
    return list(sensitivity.flaws(model, None))

json.dump([flaws(*case) for case in json.loads(sys.argv[2])], sys.stdout)
"""


@pytest.mark.long
def test_a_model_that_would_hide_faults_is_found_out():
    cases = {
        "": ([], 0),
        "its logits are not finite": (["lm_head"], float("nan")),
        "it gives nearly the same token everywhere, or repeats its input": (["lm_head"], 0),
        "an earlier token hardly changes its answer": (["o_proj"], 0),
        "layer 1 hardly changes its answer": (["1.self_attn.o_proj", "1.mlp.down_proj"], 0),
    }
    folder = locate.fetch("tiny-llama", None, None)
    command = [
        sys.executable,
        "-c",
        _FLAWS_WITH_OTHER_WEIGHTS,
        folder,
        json.dumps([*cases.values()]),
    ]
    found = json.loads(subprocess.check_output(command))
    assert [next(iter(flaws), "") for flaws in found] == list(cases)


@pytest.mark.long
def test_the_sweep_has_what_the_backend_claims_and_only_when_it_is_named(kit):
    swept = kit("check", "--co", "-m", "sweep", report=None).output
    assert "test_architecture[eager-prefix-sweep-tiny-granite]" in swept
    assert "mixtral" not in swept.partition("plan: combinations")[0]
    assert "test_architecture" not in kit("check", "--co", "-m", "slow", report=None).output


def test_which_types_keep_a_state_or_a_latent():
    types = ("llama", "gpt_oss", "mamba2", "granitemoehybrid", "qwen3_next", "lfm2", "deepseek_v3")
    assert [*filter(by_type.is_recurrent, types)] == [*types[2:6]]
    assert [*filter(by_type.has_latent_attention, types)] == ["deepseek_v3"]
    assert not by_type.is_recurrent("../no such type")


def test_the_default_run_starts_no_architecture_that_is_not_claimed(kit):
    planned = kit("check", "--co", report=None).output.partition("plan: combinations")[0]
    assert "tiny-granitemoehybrid" in planned
    for unclaimed in ("granite4", "gemma3", "mixtral", "tiny-mistral]", "mistral_alone", "_state_"):
        assert unclaimed not in planned


def test_a_named_hybrid_gets_the_tests_of_its_state(kit):
    planned = kit("check", "--co", "--model", "tiny-granite4", "-m", "recurrent", report=None)
    assert "test_state_in_reused_slots[eager-prefix-tiny-granite4]" in planned.output


def test_an_fp8_model_keeps_the_soft_cap_on_its_attention(references, tmp_path):
    """The copy only calls itself FP8, and has no scales, so it must give the same logprobs."""
    plain = references.of("tiny-gemma2", None, "decoder", False)
    folder = shutil.copytree(plain.folder, tmp_path / "fp8")
    scheme = {"weights": {"type": "float", "num_bits": 8, "strategy": "tensor"}}
    quantization = {"quant_method": "compressed-tensors", "config_groups": {"all": scheme}}
    config = contents.config(folder) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    fp8 = references.of(str(folder), None, "decoder", False)
    assert honest.verdict(fp8, honest.transcript(plain)).outcome == "passed"
