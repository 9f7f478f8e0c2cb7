"""A test's own engine: the marker, a model's `env` and `name`, and changed variables."""

import json
import re

import pytest

from tests.kit import HEADER, ONE_ENGINE
from vllm_spyre_tests import UsageError
from vllm_spyre_tests._base import EngineOptions
from vllm_spyre_tests._config import Options, Settings
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._plan import plan, with_options

_MARKED = """
two = pytest.mark.vllm_engine(shapes={"slots": 2}, engine_args={"max_logprobs": 7})

@two
def test_first(engine):
    transcript = engine.run([Request([1, 2], max_tokens=3)] * 3)
    assert (engine.facts.slots, engine.facts.max_logprobs) == (2, 7)
    assert transcript.bounds.block == 64
    assert [(s.prefilled, s.decoded, s.waiting, s.blocks) for s in transcript.steps[:3]] == [
        ((0,), (), (1, 2), 1),
        ((1,), (), (2,), 2),
        ((), (0, 1), (2,), 4),
    ]

def test_plain(engine):
    engine.run([Request([1, 2])])
    assert engine.slots == 4

@two
def test_second(engine):
    engine.run([Request([1, 2])])
"""
_VARIABLES = """
def test_patched(engine, monkeypatch):
    monkeypatch.setenv("VLLM_DT_MAX_BATCH_TKV_LIMIT", "640")
    engine.run([Request([1, 2])])
    assert engine.facts.volume == 640

def test_after_it(engine):
    engine.run([Request([1, 2])])
    assert engine.facts.volume == 2048

@pytest.mark.vllm_engine(env={"VLLM_DT_MAX_BATCH_TKV_LIMIT": 704})
def test_marked(engine):
    engine.run([Request([1, 2])])
    assert engine.facts.volume == 704
"""
_TWICE = """
[[models]]
id = "tiny-llama"
name = "plain"
[[models]]
id = "tiny-llama"
name = "tight"
env = { VLLM_DT_MAX_BATCH_TKV_LIMIT = 1152 }
[hardware.cpu.override.tight]
shapes.slots = 2
"""


def test_tests_with_the_same_marker_share_one_engine(warm):
    result = warm("check", *ONE_ENGINE, warm.write("test_it.py", HEADER + _MARKED), "-v")
    assert [*result.outcomes.values()] == ["passed"] * 3
    assert [name.partition("[")[0] for name in result.outcomes][1:] == ["test_first", "test_second"]
    assert result.output.count("starting eager") == 2


def test_a_marked_engine_goes_whole_to_a_worker_of_its_own(warm):
    result = warm("check", *ONE_ENGINE, "-n2", "-vv", warm.write("test_it.py", HEADER + _MARKED))
    passes = re.findall(r"\[(gw\d)\] \[ *\d+%\] PASSED \S*::(\w+)", result.output)
    worker = {test: name for name, test in passes}
    assert worker["test_first"] == worker["test_second"] != worker["test_plain"]


@pytest.mark.long
def test_variables_reach_the_engine_and_no_later_one(warm):
    result = warm("check", *ONE_ENGINE, warm.write("test_it.py", HEADER + _VARIABLES))
    assert [*result.outcomes.values()] == ["passed"] * 3


@pytest.mark.long
@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("shape={}", "Did you mean 'shapes'?"),
        ("shapes={'slot': 2}", "Did you mean 'slots'?"),
        ("name='server'", "already called 'server'"),
        ("engine_args={'a': object()}", "JSON"),
    ],
)
def test_a_wrong_marker_names_its_cause(warm, given, cause):
    source = f"@pytest.mark.vllm_engine({given})\ndef test_it(engine): ..."
    result = warm("check", *ONE_ENGINE, warm.write("test_it.py", HEADER + source))
    assert (result.code != 0, cause in result.output) == (True, True)
    assert "Traceback" not in result.output


def test_a_scenario_file_has_an_engine_of_its_own(warm):
    requests = [{"prompt": [1, 2]}] * 3
    scenario = {"format": 1, "model": "tiny-llama", "mode": "continuous", "requests": requests}
    warm.write("it.json", json.dumps(scenario | {"engine": {"shapes": {"slots": 2}}}))
    result = warm("replay", "it.json")
    (path,) = result.folder.glob("transcripts/*")
    assert (result.code, json.loads(path.read_text())["facts"]["slots"]) == (0, 2)


def test_a_model_can_be_listed_twice_under_two_names(tmp_path):
    def offline(*names):
        specs = plan(Settings(Options(model=names, mode=["chunked"]), tmp_path), FEATURES)
        return {t.id: t for t in specs if not (t.server or t.executor)}

    config = tmp_path / "vllm-spyre-tests.toml"
    config.write_text(_TWICE)
    plain, tight = offline().values()
    assert (plain.id, tight.id) == ("eager-chunked-plain", "eager-chunked-tight")
    assert (plain.slots, tight.slots, plain.forks, tight.forks) == (4, 2, True, False)
    assert tight.environment["VLLM_DT_MAX_BATCH_TKV_LIMIT"] == "1152"
    assert ([*offline("tight")], len(offline("tiny-llama"))) == ([tight.id], 2)
    config.write_text(_TWICE.replace('"plain"', '"tight"'))
    with pytest.raises(UsageError, match="lists tight twice"):
        offline()


def test_a_marker_with_only_may_refuse_is_not_dropped(tmp_path):
    spec = plan(Settings(Options(model=["tiny-llama"]), tmp_path), FEATURES)[0]
    assert with_options(spec, EngineOptions(may_refuse=["fp8"])).options.may_refuse == ("fp8",)
