"""The plugin fits the installed vLLM, and takes what it lists as supported. No engine starts."""

import pytest

pytestmark = pytest.mark.interface


def test_every_module_imports(engine):
    engine.inspect("imports")


def test_names_from_vllm_exist(engine):
    engine.inspect("names")


def test_overrides_take_what_vllm_passes(engine):
    engine.inspect("overrides")


def test_calls_fit_vllms_signatures(engine):
    engine.inspect("calls")


@pytest.mark.vllm_promises
def test_supported_models_are_accepted(engine):
    engine.inspect("promises")
