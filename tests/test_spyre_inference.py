"""spyre-inference's plans, and the stand-in for its device. These tests also run on its own stack."""

import os
import re
import subprocess
import sys

import pytest

from tests import plans
from vllm_spyre_tests import EngineSetup, Mode
from vllm_spyre_tests._backends import STAND_IN, spyre_inference

_SET_UP = """
import pytest, torch, torch_spyre
torch_spyre._autoload()
torch.set_grad_enabled(False)

def nearest(x):
    fraction, exponent = torch.frexp(x.double())
    return torch.ldexp((fraction.abs() * 1024 + 0.5).floor() * x.sign() / 1024, exponent).float()

def on_card(x):
    return x.half().to("spyre")

def read(x):
    return x.float().cpu()
"""
_ARITHMETIC = """
x, w = on_card(torch.randn(8, 64)), on_card(torch.randn(64, 5))
a, b = read(x), read(w)
assert (x.device.type, x.dtype) == ("spyre", torch.float16) and torch.equal(a, nearest(a))
for operation in (torch.exp, torch.tanh, lambda t: t * 3.3, lambda t: t.softmax(-1), lambda t: t.sum(0)):
    assert torch.equal(read(operation(x)), nearest(operation(a)))
assert torch.equal(read(x @ w), nearest(a @ b))
assert torch.equal(read(x.float() * 3.3), a * 3.3), "float32 is not rounded"

x[2:4].t().mul_(1.7)
a[2:4] = nearest(a[2:4] * 1.7)
assert torch.equal(read(x), a), "a write through a view reaches its base, and nothing else"

large = on_card(torch.tensor([3000.0])).pow(2)
assert read(large).item() == nearest(torch.tensor(3000.0**2)) and large.cpu().isinf()
assert read(large * large).isinf() and read(torch.maximum(large, large * torch.nan) + 1).isnan()
assert read(torch.empty(3, dtype=torch.float16, device="spyre")).isnan().all()

with pytest.raises(RuntimeError, match="same device"):
    x + a.half()
with pytest.raises(RuntimeError, match="dtype"):
    x @ w.float()
"""
_COMPILATION = """
from vllm_spyre_tests._vllm import compilations
compilations.announce_from_now_on()

def kernel(x, cache, rows):
    cache.index_copy_(0, rows, x * 1.1)
    return (x @ cache.t()).exp().sum(-1)

class Block(torch.nn.Module):
    def forward(self, x, residual):
        return x if residual is None else x + residual

compiled, blocks = torch.compile(kernel, dynamic=False), [Block(), Block()]
for block in blocks:
    block.compile(fullgraph=True, dynamic=False)
for length in (3, 4, 3, 4, 3):
    x, rows = on_card(torch.randn(length, 8) / 4), torch.arange(length).to("spyre")
    one, other = (on_card(torch.zeros(6, 8)) for _ in range(2))
    assert torch.equal(read(compiled(x, one, rows)), read(kernel(x, other, rows)))
    assert torch.equal(read(one), read(other))
    blocks[1](blocks[0](x, None), x)
"""


def on_the_stand_in(code, **variables):
    env = os.environ | {"PYTHONPATH": str(STAND_IN), "VLLM_PLUGINS": ""} | variables
    ran = subprocess.run(
        [sys.executable, "-c", _SET_UP + code], env=env, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stderr


def test_the_device_computes_as_a_card_does():
    on_the_stand_in(_ARITHMETIC)


@pytest.mark.long
@pytest.mark.parametrize("is_not_traced", ["0", "1"])
def test_the_stand_in_counts_the_graphs_that_dynamo_traces(is_not_traced):
    log = on_the_stand_in(_COMPILATION, TORCHDYNAMO_DISABLE=is_not_traced)
    assert re.findall(r"torch compiled (\w+)", log) == ["kernel", "forward", "forward"] * 2


def test_without_a_card_the_default_run_is_a_rehearsal(tmp_path):
    started = plans.collected(tmp_path, plugin="spyre-inference").engines
    assert {name.partition("-")[0] for name in started} == {"rehearsal"}
    for part in ("server", "tp2", "qwen3-head128", "roberta-scoring", "no_speedups"):
        assert any(part in name for name in started), part


def test_a_card_gets_few_starts_few_lengths_and_time_to_compile(tmp_path):
    plan = plans.collected(tmp_path, plugin="spyre-inference", **plans.four_cards(tmp_path))
    assert 0 < len(plan.engines) <= 10
    assert all(re.match("native-.*(micro-g3.3|roberta|full-width)", name) for name in plan.engines)
    assert not any(re.search("FP8|lora", name) for name in plan.engines)
    assert "native-prefix-micro-g3.3-8b-instruct-1b-tp4-mp" in plan.engines
    assert len(plan.tests) < 30
    backend = spyre_inference.SpyreInference()
    setup = EngineSetup(mode=Mode.PREFIX, shapes=backend.shapes, dtype="float16")
    assert backend.environment(setup) == {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "7200"}
