import pytest

from vllm_spyre_tests import Engine
from vllm_spyre_tests.suite._inputs import SHORT, need_room

_SHORT_ANSWER = 20


@pytest.fixture(autouse=True)
def _room_for_short_answers(request: pytest.FixtureRequest, engine: Engine) -> None:
    """Most tests take this much for granted. `basic` adapts to any shapes."""
    if engine.kind == "decoder" and not request.node.get_closest_marker("basic"):
        need_room(engine, SHORT, _SHORT_ANSWER)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.import_plugin("vllm_spyre_tests.plugin")
