"""An overflow of float16 is called one, with its evidence, and no other fault is."""

import re
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from faultbank.planting import bank, planted
from tests.kit import HEADER
from vllm_spyre_tests._models import locate

_LOADED = "        self.model.eval()\n"
_LAYERS = "self.model.base_model.layers"
_LOUD_TOKEN = 70


def scaled(folder, name, *changes):
    """Copy a tiny model. Each change has a tensor's name, its rows, and a factor for them."""
    copy = shutil.copytree(locate.on_disk(name, None, None), folder / "loud")
    tensors = load_file(copy / "model.safetensors")
    for suffix, rows, factor in changes:
        (tensor,) = [tensor for key, tensor in tensors.items() if key.endswith(suffix)]
        tensor[rows] *= factor
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


@pytest.fixture
def failure_with(run, plugin):
    """The model has one token with a large embedding, and a last MLP that passes 65,504."""
    model = scaled(
        run.folder,
        "tiny-llama",
        ("embed_tokens.weight", _LOUD_TOKEN, 3000),
        ("layers.1.mlp.down_proj.weight", ..., 1e5),
    )
    request = f"Request([257, {_LOUD_TOKEN}, 40], max_tokens=1, logprobs=20)"
    run.write("test_it.py", f"{HEADER}def test_it(engine): engine.verify([{request}])")
    run.write("vllm-spyre-tests.toml", 'hardware.cpu.precision = "float16"')

    def case(line):
        fault = bank()["one-layer"].but(edits=[(_LOADED, f"{_LOADED}        {line}\n")])
        with planted(fault, plugin):
            selection = ("--model", model, "--mode", "continuous", "-n0", "test_it.py")
            return run("check", *selection).case("test_it")

    return case


def size_in(message):
    return float(re.search(r"reaches ([\d,]+)", message)[1].replace(",", ""))


def test_a_norm_that_squares_in_sixteen_bits_overflows(failure_with):
    squares = "x.half().pow(2).float().mean(-1, keepdim=True)"
    case = failure_with(
        f"ln = {_LAYERS}[0].ln; ln.forward = lambda x: ln.weight * x * ({squares} + ln.eps).rsqrt()"
    )
    assert case["location"] == {"layer": 0, "part": "norm", "position": 1}
    assert "this is an overflow of float16" in case["message"]
    assert "to float32 before it is squared" in case["message"]
    assert size_in(case["message"]) > 65504


def test_a_large_activation_overflows(failure_with):
    hook = "lambda _, __, out: out.half().float()"
    case = failure_with(f"{_LAYERS}[1].ff_sub_layer.register_forward_hook({hook})")
    assert (case["codes"], case["location"]["part"]) == (["logprob.invalid"], "mlp")
    assert "this is an overflow of float16" in case["message"]
    assert "model.layers.1.mlp.down_proj" in case["message"]
    assert size_in(case["message"]) > 65504


@pytest.mark.long
@pytest.mark.parametrize("factor", ["torch.nan", "0"])
def test_a_norm_that_is_wrong_at_small_values_too_is_no_overflow(failure_with, factor):
    """The same norm's squares do pass 65,504 at one position, and so does a later part."""
    case = failure_with(f"{_LAYERS}[0].ln.register_forward_hook(lambda _, __, x: x * {factor})")
    assert case["location"] == {"layer": 0, "part": "norm", "position": 0}
    assert "overflow" not in case["message"].partition("rerun:")[0]


@pytest.mark.long
@pytest.mark.parametrize("factor", [1e7, 1])
def test_without_hooks_a_nan_is_a_likely_overflow_only_beside_a_large_value(run, plugin, factor):
    model = scaled(run.folder, "tiny-embedding", ("layer.1.output.dense.weight", ..., factor))
    run.write(
        "vllm-spyre-tests.toml",
        f'hardware.cpu.precision = "float16"\n[[models]]\nid = "{model}"\nkind = "embedding"',
    )
    before = "hidden_state[-prompt_len:]"
    with planted(bank()["pooling-padding"].but(edits=[(before, f"{before} * torch.nan")]), plugin):
        case = run("check", "--model", model, "-k", "test_one_text", "-n0").case("test_one_text")
    assert case["codes"] == ["vector.invalid"]
    assert ("likely an overflow of float16" in case["message"]) == (factor > 1)
