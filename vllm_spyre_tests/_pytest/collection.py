"""Which engines each test runs on, and in what order."""

from collections.abc import Iterator

import pytest

from vllm_spyre_tests._data.errors import UsageError
from vllm_spyre_tests._data.terms import MODE_CAPABILITIES, POOLING_KINDS
from vllm_spyre_tests._pytest import idle_entries
from vllm_spyre_tests._pytest.engine_marker import engines_for
from vllm_spyre_tests._pytest.items import (
    ENGINE_MARKER,
    NO_ENGINE,
    PROMPTS_MARKER,
    SCENARIOS_MARKER,
    TARGET_PARAMETER,
    input_of,
    needs,
    takes_input,
    target_of,
)
from vllm_spyre_tests._pytest.options import SUITE
from vllm_spyre_tests._pytest.ordering import in_order
from vllm_spyre_tests._pytest.repeats import is_repeat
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
    "multimodal": "requests with images; runs on the models that take them",
    "architecture": "depends on the model's own code, so each model of the zoo gets it",
    "full_model": "a full-size model; left out unless -m names it",
    "slow": "too long for every pull request; left out unless -m names it",
    "multi": "tensor parallelism",
    "basic": "four natural prompts, greedy",
    "e2e": "runs a real engine",
    "sampling": "per-request sampling settings",
    "server": "goes through the OpenAI server",
    "lora": "requests with LoRA adapters",
    "speculative": "speculative decoding",
    "pressure": "a scarce pool, a limit that binds, many slots or a long context",
    ENGINE_MARKER: "a test's own engine: env, engine_args, shapes, tight, off_grid, switches, speculation",
    "vllm_pooling": "a test for both embedding and scoring models",
    "vllm_requires": "the capabilities that a test needs; use vllm_spyre_tests.requires",
    PROMPTS_MARKER: "runs for each batch of the user's prompts, which it takes as `own_prompts`",
    SCENARIOS_MARKER: "runs for each scenario file that suits the engine, taken as `scenario`",
}
_KINDS = {"decoder", "embedding", "scoring", "encoder_decoder"}
_LEFT_OUT = ("slow", "full_model")
_OF_MODES = frozenset().union(*MODE_CAPABILITIES.values())


def _has_work(item: pytest.Item) -> bool:
    if takes_input(item) and not input_of(item):
        return False
    return TARGET_PARAMETER not in getattr(item, "fixturenames", ()) or bool(target_of(item))


def _is_in_its_tier(target: Target, marks: set[str]) -> bool:
    """Whether the key `tests` of the target's model takes in a test with these markers."""
    if target.model.tests == "architecture":
        if "multi" in marks and not target.quantized:  # only scales make sharding differ
            return False
        return bool(marks & {"architecture", "multimodal"})
    return target.model.tests != "pressure" or "pressure" in marks


def _suits(test: pytest.Item, marks: set[str], target: Target) -> bool:
    """A test's own markers choose the kind of model, the server and tensor parallelism."""
    kinds = set(POOLING_KINDS) if "vllm_pooling" in marks else marks & _KINDS or {"decoder"}
    return bool(
        target.setup.kind in kinds
        and target.serves in ("all", "prompts" if PROMPTS_MARKER in marks else "suite")
        and target.server == bool("server" in marks or (target.url and takes_input(test)))
        and _is_in_its_tier(target, marks)
        and (target.setup.multimodal or "multimodal" not in marks)
        and (target.setup.tensor_parallel > 1 if "multi" in marks else target.smallest)
        and (target.url or needs(test) & _OF_MODES <= target.capabilities)
    )


def _is_slow(test: pytest.Item, marks: set[str], planned: Target, engine: Target) -> bool:
    """By the key `tests` of the model, or since a start of its own costs more than it may show."""
    tier = "all" if takes_input(test) else planned.model.tests
    if tier == "basic" and "basic" not in marks:
        return True
    if not test.path.is_relative_to(SUITE):
        return False
    if tier == "brief" and not marks & {"architecture", "multimodal"}:
        return True
    if engine is planned:
        return False
    return planned.backend.costly_starts or bool(engine.features and not planned.last_mode)


class Collection:
    """Makes a test for each engine that suits it, and settles which of them run."""

    def __init__(self, run: Run) -> None:
        self._run = run

    @pytest.hookimpl(tryfirst=True)  # so that the engine comes first in the id
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if TARGET_PARAMETER in metafunc.fixturenames:
            try:
                params = list(self._params(metafunc.definition))
            except UsageError as error:
                raise pytest.Collector.CollectError(str(error)) from None
            metafunc.parametrize(TARGET_PARAMETER, params or [pytest.param(None, id=NO_ENGINE)])

    def _params(self, test: pytest.Item) -> Iterator[object]:
        own = {mark.name for mark in test.iter_markers()}
        for target in self._run.targets:
            if _suits(test, own, target):
                for engine in engines_for(self._run, test, target):
                    marks = set(target.marks)
                    if _is_slow(test, own, target, engine):
                        marks.add("slow")
                    yield pytest.param(
                        engine, id=engine.id, marks=[*map(self._mark, sorted(marks))]
                    )

    def _mark(self, name: str) -> pytest.MarkDecorator:
        if name not in MARKERS:
            self._run.config.addinivalue_line("markers", f"{name}: from a model's entry")
        mark: pytest.MarkDecorator = getattr(pytest.mark, name)
        return mark

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Iterator[None]:
        """Leave out what was not asked for, or has finished. Last of all, order the rest."""
        self._run.notices |= dict.fromkeys(idle_entries.notices(self._run.settings, items))
        items[:] = filter(_has_work, items)
        for item in items:
            if is_repeat(item, self._run.settings):
                item.add_marker("slow")
        unasked = [mark for mark in _LEFT_OUT if mark not in config.getoption("markexpr")]
        left_out = {
            i: None for i in items if target_of(i) and any(map(i.get_closest_marker, unasked))
        }
        items[:] = [item for item in items if item not in left_out]
        config.hook.pytest_deselected(items=list(left_out))
        yield
        if finished := [item for item in items if item.nodeid in self._run.finished]:
            items[:] = [item for item in items if item.nodeid not in self._run.finished]
            config.hook.pytest_deselected(items=finished)
        if any(map(target_of, items)):
            items[:] = in_order(self._run, items)
