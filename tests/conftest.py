"""The kit's own tests. Every engine in them is real vLLM with the default stack's plugin."""

import os

import pytest

from tests.kit import Kit
from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._runs.references import References
from vllm_spyre_tests._runs.services import Services


@pytest.fixture(autouse=True)
def _no_job_settings(monkeypatch):
    """A job's own variables are for the suite, and not for the runs that these tests start."""
    for name in list(os.environ):
        if name.startswith(
            ("VLLM_SPYRE_TEST_", "SENDNN_INFERENCE_TEST_", "GITHUB_STEP", "PYTEST_XDIST")
        ):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def services():
    shared = Services(workers=2)
    yield shared
    shared.close()


@pytest.fixture(scope="session")
def references(services):
    return References(services, None, print)


@pytest.fixture(scope="session")
def tiny(references):
    return references.of("tiny-llama", None, "decoder", False)


@pytest.fixture
def kit(tmp_path):
    """Runs the command as a user would."""
    with Kit(tmp_path) as runner:
        yield runner


@pytest.fixture
def warm(tmp_path, services):
    """The same, but its engines fork from a vLLM that these tests import only once."""
    services.launcher(registry.load("eager"))
    services.reference().close()
    with Kit(tmp_path, services.addresses) as runner:
        yield runner
