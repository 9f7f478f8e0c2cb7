"""A scenario file that cannot run is refused or skipped, and never blamed on the engine."""

import json
from pathlib import Path

import pytest

from tests.kit import HEADER, ONE_ENGINE
from vllm_spyre_tests import UsageError
from vllm_spyre_tests._config import Options, Settings
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._plan import plan
from vllm_spyre_tests._session import Session, scenario_fit

CASES = Path(__file__).with_name("cases")
OWN = {"model": "tiny-llama", "mode": "continuous"}
BEYOND = 99999


@pytest.fixture
def load(services, tmp_path):
    """The session, an engine and the scenario, for a file in the configured folder."""

    def load(request, named=False, **made_for):
        path = tmp_path / "regressions" / "it.json"
        path.parent.mkdir(exist_ok=True)
        requests = [{"prompt": [1, 2]} | request]
        path.write_text(json.dumps({"format": 1, "requests": requests} | made_for))
        (tmp_path / "vllm-spyre-tests.toml").write_text('scenarios = "regressions"')
        options = Options(
            model=["tiny-llama"], mode=["continuous"], scenario=[str(path)] if named else []
        )
        settings = Settings(options, tmp_path)
        session = Session(settings, services)
        return session, plan(settings, FEATURES)[0], settings.scenarios[path]

    return load


@pytest.mark.long
@pytest.mark.parametrize("how", ["-n0", "-n1"])
def test_an_invalid_file_exits_4_before_any_engine_starts(warm, how):
    result = warm("replay", CASES / "id-beyond-vocabulary.json", how, "-v")
    assert result.code == 4
    assert "id-beyond-vocabulary.json" in result.output
    assert f"prompt has the id {BEYOND}" in result.output
    assert "starting" not in result.output


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"logit_bias": {BEYOND: 1}}, "logit_bias has the id"),
        ({"stop_token_ids": [BEYOND]}, "stop_token_ids has the id"),
        ({"allowed_token_ids": [BEYOND]}, "allowed_token_ids has the id"),
        ({"encoder_prompt": [1]}, "takes no encoder_prompt"),
        ({"max_tokens": 5000}, "do not fit"),
        ({"prompt": [1] * 5000}, "do not fit"),
        ({"logprobs": 5000}, "max_logprobs"),
        ({"text": "other"}, "text does not encode"),
        ({"messages": [{"role": "user", "content": "other"}]}, "messages"),
        ({"constraint": {"regex": "("}}, "invalid regex"),
        ({"constraint": {"json_schema": {"type": "word"}}}, "invalid schema"),
    ],
)
def test_what_makes_a_file_invalid(load, fields, cause):
    for where in (OWN, {"named": True}):
        session, spec, _ = load(fields, **where)
        with pytest.raises(UsageError, match=rf"it\.json.*requests\[0\].*{cause}"):
            scenario_fit.refuse_invalid(session, [spec])


def test_a_file_that_names_no_mode_must_still_suit_its_model(load):
    session, spec, _ = load({"prompt": [BEYOND]}, model="tiny-llama")
    with pytest.raises(UsageError, match="beyond the vocabulary"):
        scenario_fit.refuse_invalid(session, [spec])


@pytest.mark.parametrize(
    "made_for", [{}, {"model": "tiny-llama"}, OWN | {"model": "other"}, OWN | {"mode": "static"}]
)
def test_a_configured_file_for_another_engine_skips(load, made_for):
    session, spec, scenario = load({"max_tokens": 5000}, **made_for)
    scenario_fit.refuse_invalid(session, [spec])
    assert "do not fit" in scenario_fit.why_skip(session, spec, scenario)


def test_valid_text_and_a_request_that_must_be_refused_run(load, tiny):
    text = {"text": "Hi", "prompt": tiny.encode("Hi")}
    for fields in (text, {"prompt": [BEYOND], "refused": True}):
        session, spec, scenario = load(fields, **OWN)
        scenario_fit.refuse_invalid(session, [spec])
        assert scenario_fit.why_skip(session, spec, scenario) is None


def test_seeds_skip_where_the_engine_takes_none(load, monkeypatch):
    session, spec, scenario = load({"temperature": 1, "seed": 3}, **OWN)
    assert scenario_fit.why_skip(session, spec, scenario) is None
    monkeypatch.setattr(spec.backend, "capabilities", ())
    assert "seeds" in scenario_fit.why_skip(session, spec, scenario)


_OWN_FIXTURE = """
@pytest.fixture(params=[None])
def scenario(request):
    return [Request([1, 2])]

def test_mine(engine, scenario):
    engine.run(scenario)

@pytest.mark.vllm_prompts
def test_marked(engine, prompts, own_prompts):
    engine.run(Request(prompts.encode(text)) for text in own_prompts)
"""


def test_only_a_marker_hands_a_test_the_users_input(warm):
    test, prompts = warm.write("test_it.py", HEADER + _OWN_FIXTURE), warm.write("p.txt", "One")
    result = warm("check", *ONE_ENGINE, test, f"--prompts={prompts}")
    assert (result.code, [*result.outcomes.values()]) == (0, ["passed", "passed"])
