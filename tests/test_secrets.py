"""No secret that an engine is given stands in a report folder, or in the output."""

import pytest

from tests.kit import HEADER, ONE_ENGINE
from vllm_spyre_tests._base import secrets

_TOKEN, _PASSWORD = "hf_" + "s3cr3t" * 5, "correct-horse-battery"
_SETTINGS = f"""
[hardware.cpu.engine_args]
hf_token = "{_TOKEN}"
additional_config = {{ store = {{ password = "{_PASSWORD}" }} }}
"""
_OWN = """
def test_offline(engine):
    engine.verify([Request([1, 2])])

@pytest.mark.server
@pytest.mark.vllm_engine(engine_args={"max_logprobs": "many"})
def test_a_server_that_does_not_start(engine):
    engine.verify([Request([1, 2])])

@pytest.mark.vllm_engine(engine_args={"max_num_seqs": "odd"})
def test_an_engine_that_does_not_start(engine):
    engine.verify([Request([1, 2])])
"""


@pytest.mark.long
def test_secrets_in_engine_arguments_are_written_nowhere(warm):
    warm.write("vllm-spyre-tests.toml", _SETTINGS)
    own = warm.write("test_own.py", HEADER + _OWN)
    result = warm("check", *ONE_ENGINE, own, "-s", "--junitxml=report/junit.xml")
    assert sorted(result.outcomes.values()) == ["failed", "failed", "passed"]
    written = {
        p: p.read_bytes().decode(errors="replace") for p in result.folder.rglob("*") if p.is_file()
    }
    assert any("[secret]" in text for path, text in written.items() if path.suffix == ".log")
    written |= {"check": result.output, "doctor": warm("doctor").output}
    assert [name for name, text in written.items() if _TOKEN in text or _PASSWORD in text] == []


@pytest.mark.parametrize(
    ("table", "text", "shown"),
    [
        ({"hf_token": "7"}, "{'hf_token': '7', 'seed': 7}", "{'hf_token': '[secret]', 'seed': 7}"),
        ({"api_key": ["ab"]}, "--api-key ab --model ab", "--api-key [secret] --model ab"),
        ({"MY_SECRET": "back\\slash"}, repr("back\\slash"), "'[secret]'"),
        ({"max_tokens": "123456789"}, "123456789", "123456789"),
    ],
)
def test_a_secret_is_hidden_in_each_form_and_nothing_else_is(monkeypatch, table, text, shown):
    monkeypatch.setattr(secrets, "_known", set())
    secrets.remember(table)
    assert secrets.hidden(text) == shown
