import pytest

from vllm_spyre_tests import Capability, Engine, Prompts, Request
from vllm_spyre_tests.suite._inputs import SHORT, need_room

_SHORT_ANSWER = 20
_TOP = 20


@pytest.fixture(autouse=True)
def _room_for_short_answers(request: pytest.FixtureRequest, engine: Engine) -> None:
    """Most tests take this much for granted. `basic` adapts to any shapes."""
    if engine.kind == "decoder" and not request.node.get_closest_marker("basic"):
        need_room(engine, SHORT, _SHORT_ANSWER)


@pytest.fixture(autouse=True)
def _fit_requests_to_the_engine(
    request: pytest.FixtureRequest, engine: Engine, prompts: Prompts
) -> None:
    """In 16 bits, more logprobs make the verdict sharper. A user's scenario stays as it is."""

    def fitted(asked: Request) -> Request:
        if not engine.has(Capability.SEEDS):
            asked = asked.without("seed")
        if engine.precision == "float32" or "logprobs" in asked.model_fields_set:
            return asked
        if asked.changes_logits and engine.has(Capability.RAW_LOGPROBS):
            return asked.but(
                logprobs=min(max(engine.facts.max_logprobs, 5), prompts.vocabulary_size)
            )
        return asked.but(logprobs=_TOP)

    if "scenario" not in request.fixturenames:
        engine.adapt = fitted


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.import_plugin("vllm_spyre_tests.plugin")
