"""A distinct copy has no coincidence, and each field that it changes matters."""

import json
import subprocess
import sys

import pytest

from vllm_spyre_tests import UsageError
from vllm_spyre_tests._models import contents, distinct, locate

_PUT_BACK = """
import json, sys, torch, transformers
folder, ids = sys.argv[1], torch.arange(30, 70)[None]
def logprobs(**fields):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **fields)
    return model(ids).logits.log_softmax(-1)
defaults, plain = transformers.LlamaConfig().to_dict(), logprobs()
moved = {n: (logprobs(**{n: defaults[n]}) - plain).abs().max().item() for n in sys.argv[2:]}
print(json.dumps(moved))
"""


@pytest.mark.parametrize(
    "copy",
    [
        distinct.Copy("tiny-llama"),
        distinct.Copy("org/model", 7),
        distinct.Copy("/a/b:c", 12, ("head_dim", "text_config.mlp_bias")),
    ],
)
def test_a_name_says_all_about_its_copy(copy):
    assert distinct.Copy.named(copy.name) == copy
    assert locate.prefix_of(copy.name) + copy.original == copy.name


def test_other_names_are_no_copies():
    assert [*map(distinct.Copy.named, ["distinct", "distinctive:x", "distinct:"])] == [None] * 3


@pytest.mark.parametrize("sizes", distinct.rules()["sizes"])
def test_no_two_sizes_of_attention_and_mlp_agree(sizes):
    width, heads, groups, head = (sizes[n] for n in ("width", "heads", "kv_heads", "head_size"))
    given = [width, heads, groups, head, sizes["layers"], sizes["mlp"], sizes["shared_mlp"]]
    every = [*given, width // heads, heads // groups, heads * head, groups * head]
    assert len({*every}) == len(every)


@pytest.mark.long
def test_each_changed_field_moves_the_saved_model():
    folder = locate.fetch("distinct-but-head_dim:tiny-llama", None, None)
    changed = json.loads((folder / distinct.EFFECTS).read_text())
    assert {"attention_bias", "mlp_bias", "rope_theta"} <= changed.keys()
    config = contents.config(folder)
    assert config["head_dim"] * config["num_attention_heads"] == config["hidden_size"]
    printed = subprocess.check_output([sys.executable, "-c", _PUT_BACK, folder, *changed])
    assert min(json.loads(printed.splitlines()[-1]).values()) > 0.02


def test_a_quantised_model_has_no_copy():
    with pytest.raises(UsageError, match=r"distinct:tiny-fp8 cannot be generated: .*quantised"):
        locate.fetch("distinct:tiny-fp8", None, None)
