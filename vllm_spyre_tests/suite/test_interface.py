"""The plugin fits the installed vLLM's API, and accepts the models that it calls supported. No
engine starts. Each `inspect` has a child process read the plugin, and any mismatch fails the test.
"""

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
    """Promises are the models and sizes in the plugin's list of supported models, and its docs."""
    engine.inspect("promises")
