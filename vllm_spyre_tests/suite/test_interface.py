"""The plugin fits the installed vLLM, and takes what it lists as supported. No engine starts. Each
`inspect` has a child process read the plugin, and what it finds wrong fails the test.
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
    """The plugin's promises are the models and sizes that its list and its docs call supported."""
    engine.inspect("promises")
