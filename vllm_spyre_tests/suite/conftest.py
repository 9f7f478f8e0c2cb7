import pytest

from vllm_spyre_tests import Engine
from vllm_spyre_tests.suite._inputs import SHORT

_SHORT_ANSWER = 20


@pytest.fixture(autouse=True)
def _fit_the_test_to_the_engine(request: pytest.FixtureRequest, engine: Engine) -> None:
    """Skip if the engine has no room for a short prompt and answer. Pass each request through
    `engine.fit`, which chooses its number of logprobs, and drops a seed if the engine takes none.

    Tests marked `basic`, `combinations` or `vllm_bare` (with vLLM's default sizes) do not skip. The
    requests of a user's scenario file stay as they are.
    """
    if request.node.get_closest_marker("interface"):  # It reads the plugin, and has no engine.
        return
    never_skips = any(map(request.node.get_closest_marker, ("basic", "vllm_bare", "combinations")))
    if engine.kind == "decoder" and not never_skips:
        engine.need_room(SHORT, _SHORT_ANSWER)
    if "scenario" not in request.fixturenames:
        engine.adapt = engine.fit


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.import_plugin("vllm_spyre_tests.plugin")
