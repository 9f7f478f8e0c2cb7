"""The kit's own tests. Every engine in them is real vLLM with the default stack's plugin."""

import io
import os

import pytest

from faultbank.planting import copy_plugin
from tests.kit import Kit
from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._base import log
from vllm_spyre_tests._session import References, Services

collect_ignore = ["stored"]  # `test_promises.py` runs the programs there


def pytest_collection_modifyitems(config, items):
    """A bare `pytest` leaves out the long tests. Any path, `-k` or `-m` can select them."""
    has_paths = config.args_source is config.ArgsSource.ARGS
    if not (has_paths or config.option.keyword or config.option.markexpr):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


@pytest.fixture(autouse=True)
def _no_job_settings(monkeypatch):
    """A job's own variables are for the suite, and not for the runs that these tests start."""
    for name in list(os.environ):
        if name.startswith(
            ("VLLM_SPYRE_TEST_", "SENDNN_INFERENCE_TEST_", "GITHUB_STEP", "PYTEST_XDIST")
        ):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def said():
    """What the kit logs in this process, kept from among the dots of the run that runs these tests."""
    with log.logging_to(stream := io.StringIO()):
        yield stream


@pytest.fixture(scope="session")
def services():
    shared = Services(workers=2)
    yield shared
    shared.close()


@pytest.fixture(scope="session")
def references(services):
    return References(services, None)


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


@pytest.fixture(scope="session")
def scratch(tmp_path_factory, services):
    plugin = copy_plugin(tmp_path_factory.mktemp("plugin"))
    services.reference().close()
    own = Services(workers=2, shared={"reference": services.addresses["reference"]})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(plugin.parent))
        own.launcher(registry.load("eager"))
    yield plugin, own.addresses
    own.close()


@pytest.fixture
def plugin(scratch):
    """A copy of the plugin, to plant faults in."""
    return scratch[0]


@pytest.fixture
def run(tmp_path, scratch):
    """Like `warm`, with that copy."""
    with Kit(tmp_path, scratch[1]) as runner:
        runner.env["PYTHONPATH"] = str(scratch[0].parent)
        yield runner
