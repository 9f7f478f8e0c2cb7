"""Which engines each test runs on, and in what order."""

from collections.abc import Iterator

import pytest

from vllm_spyre_tests._data.terms import MODE_CAPABILITIES, POOLING_KINDS, Capability
from vllm_spyre_tests._pytest import own_inputs
from vllm_spyre_tests._pytest.run import Run
from vllm_spyre_tests._runs.targets import Target

MARKERS = {
    "cpu": "runs on a CPU backend",
    "spyre": "runs on Spyre cards",
    "decoder": "a text-generating model",
    "embedding": "an embedding model",
    "scoring": "a cross-encoder",
    "encoder_decoder": "a sequence-to-sequence model",
    "sb": "static batching",
    "cb": "continuous batching",
    "chunked_prefill": "chunked prefill",
    "prefix_caching": "prefix caching",
    "quantized": "quantised weights",
    "full_model": "a full-size model; left out unless -m names it",
    "slow": "too long for every pull request; left out unless -m names it",
    "multi": "tensor parallelism",
    "basic": "four natural prompts, greedy",
    "e2e": "runs a real engine",
    "sampling": "per-request sampling settings",
    "server": "goes through the OpenAI server",
    "vllm_pooling": "a test for both embedding and scoring models",
    "vllm_requires": "the capabilities that a test needs; use vllm_spyre_tests.requires",
}
_PARAMETER = "_vllm_target"
_KINDS = {"decoder", "embedding", "scoring", "encoder_decoder"}
_LEFT_OUT = ("slow", "full_model")
_OF_MODES = frozenset().union(*MODE_CAPABILITIES.values())


def target_of(item: pytest.Item) -> Target | None:
    callspec = getattr(item, "callspec", None)
    return callspec.params.get(_PARAMETER) if callspec else None


def test_name(item: pytest.Item) -> str:
    """The name and the test's own parameters, the same on every engine."""
    target = target_of(item)
    prefix = f"[{target.id}" if target else "["
    return item.name.replace(f"{prefix}]", "").replace(f"{prefix}-", "[")


def needs(node: pytest.Item) -> set[Capability]:
    return {need for mark in node.iter_markers("vllm_requires") for need in mark.args}


def _has_work(item: pytest.Item) -> bool:
    if _PARAMETER not in getattr(item, "fixturenames", ()):
        return True
    return bool(target_of(item)) and not own_inputs.is_empty(item)


class Collection:
    def __init__(self, run: Run) -> None:
        self._run = run

    @pytest.hookimpl(tryfirst=True)  # so that the engine comes first in the id
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if _PARAMETER in metafunc.fixturenames:
            params = list(self._params(metafunc.definition, metafunc.fixturenames))
            metafunc.parametrize(_PARAMETER, params or [pytest.param(None, id="none")])

    def _params(self, test: pytest.Item, fixtures: list[str]) -> Iterator[object]:
        """A test's own markers choose the kind of model, the server and tensor parallelism."""
        own = {mark.name for mark in test.iter_markers()}
        kinds = set(POOLING_KINDS) if "vllm_pooling" in own else own & _KINDS or {"decoder"}
        own_prompts = "own_prompts" in fixtures
        users_input = own_prompts or "scenario" in fixtures
        for target in self._run.targets:
            ranks = target.setup.tensor_parallel
            if (
                target.setup.kind in kinds
                and target.serves in ("all", "prompts" if own_prompts else "suite")
                and target.server == bool("server" in own or (users_input and target.url))
                and (ranks > 1 if "multi" in own else target.smallest)
                and (target.url or needs(test) & _OF_MODES <= target.capabilities)
            ):
                slow = target.model.tests == "basic" and not ("basic" in own or users_input)
                marks = [self._mark(name) for name in sorted({*target.marks, *["slow"] * slow})]
                yield pytest.param(target, id=target.id, marks=marks)

    def _mark(self, name: str) -> pytest.MarkDecorator:
        if name not in MARKERS:
            self._run.config.addinivalue_line("markers", f"{name}: from a model's entry")
        mark: pytest.MarkDecorator = getattr(pytest.mark, name)
        return mark

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Iterator[None]:
        """Leave out what was not asked for. Last of all, group the rest by engine."""
        items[:] = filter(_has_work, items)
        unasked = [mark for mark in _LEFT_OUT if mark not in config.getoption("markexpr")]
        left_out = {
            i: None for i in items if target_of(i) and any(map(i.get_closest_marker, unasked))
        }
        items[:] = [item for item in items if item not in left_out]
        config.hook.pytest_deselected(items=list(left_out))
        yield
        if any(map(target_of, items)):
            order: dict[Target | None, int] = {t: n for n, t in enumerate(self._run.targets)}
            items.sort(key=lambda item: order.get(target_of(item), -1))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        selected = [target for item in session.items if (target := target_of(item))]
        if selected and not (session.config.option.collectonly or self._run.is_worker):
            self._run.get_ready(selected)
            self._run.start_services(selected)
