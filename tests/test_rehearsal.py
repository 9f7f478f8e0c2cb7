"""The stand-in for the card's compiler: its rounding, its count of graphs and its reach."""

import os
import subprocess
import sys

import pytest

from faultbank.planting import copy_plugin
from vllm_spyre_tests import EngineSetup, Mode, Shapes
from vllm_spyre_tests._backends import STAND_IN, registry

_ROUNDING = """
import torch, torch_sendnn
from torch_sendnn.rounding import round_in_place

def nearest(x):
    fraction, exponent = torch.frexp(x.double())
    return torch.ldexp(torch.round(fraction * 1024) / 1024, exponent).to(x.dtype)

every_half = torch.arange(-2**15, 2**15).to(torch.int16).view(torch.float16)
normal = (every_half.abs() >= 2**-14) & (every_half.abs() < 65504)
for numbers in (every_half[normal], every_half[normal].float(), torch.randn(9999)):
    round_in_place(rounded := numbers.clone())
    assert torch.equal(rounded, nearest(numbers))
round_in_place(rounded := every_half.clone())
assert torch.equal(rounded.isnan(), every_half.isnan())
assert torch.equal(rounded.isinf(), every_half.isinf())

def model(x):
    y = x[1:] * 3
    y[:4].add_(x[0])
    return y

x = torch.randn(64)
before, expected = x.clone(), nearest(x[1:] * 3)
expected[:4] = nearest(expected[:4] + x[0])
with torch_sendnn.warmup_mode():
    assert torch.equal(torch.compile(model, backend="sendnn")(x), expected)
assert torch.equal(x, before), "an input was rounded through a view of it"
"""


def test_each_result_is_rounded_to_nine_bits():
    env = os.environ | dict(registry.load("rehearsal").import_environment())
    subprocess.run([sys.executable, "-c", _ROUNDING], env=env, check=True)


def test_only_rehearsal_sees_the_stand_in(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "theirs")
    setup = EngineSetup(mode=Mode.PREFIX, shapes=Shapes(), dtype="float16")
    paths = {n: registry.load(n).environment(setup).get("PYTHONPATH") for n in registry.names()}
    assert paths.pop("rehearsal") == f"{STAND_IN}:theirs"
    assert not any(paths.values())
    assert registry.load("rehearsal") not in registry.defaults()


@pytest.mark.long
def test_a_compilation_after_warm_up_fails_its_test_with_the_guard(kit):
    plugin = copy_plugin(kit.folder / "plugin")
    worker = plugin / "v1/worker/spyre_worker.py"
    worker.write_text(worker.read_text().replace("oblivious = True", "oblivious = False"))
    engine = ("--backend", "rehearsal", "--model", "tiny-llama", "--mode", "chunked")
    # The graph is compiled two processes below the one that the kit starts.
    test = ("-m", "not spyre", "-k", "test_sharded_server and not ray")
    result = kit("check", *engine, *test, PYTHONPATH=str(plugin.parent))
    case = result.case("test_sharded_server")
    assert case["findings"] == ["compilation"]
    assert "size mismatch" in case["message"]
    assert "NO CARD RAN" in (result.folder / "report.html").read_text()


def test_no_job_turns_the_compiler_off(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    for name in ("sendnn", "rehearsal", "inductor"):
        assert registry.load(name).import_environment()["TORCHDYNAMO_DISABLE"] == "0"


@pytest.mark.long
def test_a_plugin_that_compiles_nothing_fails(kit):
    plugin = copy_plugin(kit.folder / "plugin")
    loader = plugin / "model_executor/model_loader/spyre.py"
    loader.write_text(loader.read_text().replace("torch.compile(", "(lambda model, **_: model)("))
    engine = ("--backend", "rehearsal", "--model", "tiny-llama", "--mode", "static")
    result = kit("check", *engine, "-m", "basic", PYTHONPATH=str(plugin.parent))
    assert (result.code, result.case("test_natural_prompts")["findings"]) == (1, ["mode"])
    assert "handed no graph" in result.output
