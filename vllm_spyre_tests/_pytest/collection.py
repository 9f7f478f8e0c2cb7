"""The collection hooks, which pair tests with engines, drop slow ones and order the rest.

A target is what a test runs on: a spec, which describes one engine, or the plugin's source. A
variation is a planned engine with a test's own options laid over it, and its `parent` is that
engine.
"""

import functools
import itertools
import re
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any

import pytest

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.log import escape_for_terminal
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._plan import notices
from vllm_spyre_tests._plan.explaining import Explanation
from vllm_spyre_tests._plan.ordering import ORDER_MARKER, in_order
from vllm_spyre_tests._plan.planning import prompt_batches
from vllm_spyre_tests._plan.selection import (
    BARE_MARKER,
    DEPLOYMENT_MARKERS,
    LAST_MODE_MARKER,
    LAYOUTS_MARKER,
    MIXED_MARKER,
    PROMISES_MARKER,
    PROMPTS_MARKER,
    SCENARIOS_MARKER,
    SPARE_MARKER,
    applies,
    pace_rule,
)
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._plan.targets import Target
from vllm_spyre_tests._plan.variations import with_options
from vllm_spyre_tests._pytest.engine_marker import EngineMarker
from vllm_spyre_tests._pytest.items import (
    NO_ENGINE,
    SPEC_PARAMETER,
    input_of,
    is_of_the_array,
    planned,
    spec_of,
    test_of,
)
from vllm_spyre_tests._pytest.options import PLAN_PREFIX, SUITE, markers_named_in
from vllm_spyre_tests._pytest.run import Run
from vllm_spyre_tests._report import coverage

# The zoo is the kit's set of tiny models, one for each architecture. A bare start sets no sizes. A
# layout is a way to save a model's folder. A scenario is a list of requests with their timing. The
# pool is the KV cache's blocks, and slots are `max_num_seqs`.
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
    "recurrent": "the state of Mamba and such layers; runs on the models that have them",
    "architecture": "depends on the model's own code, so each model of the zoo gets it",
    "full_model": "a full-size model; left out unless -m names it",
    "slow": "too long for every pull request; left out unless -m names it",
    "multi": "tensor parallelism",
    "ray": "the Ray executor, on a private Ray",
    "basic": "four natural prompts, greedy",
    "e2e": "runs a real engine",
    "sampling": "per-request sampling settings",
    "server": "goes through the OpenAI server",
    **{name: text for feature in FEATURES for name, text in feature.markers.items()},
    "pressure": "a scarce pool, a limit that binds, many slots or a long context",
    "startup": "starts with no sizes, and from publishers' folders; -m startup runs them all",
    "switches": "the plugin's own variables, and vLLM's flags; -m switches runs them all",
    "combinations": "runs on each engine of the covering array; -m combinations ignores the budget",
    "compilation": "one engine with none of the kit's speed-ups, from a cold and a warm compile cache",
    "experts": "the default model that stands for all models with experts",
    "second_of_its_type": "a default model whose architecture an earlier one has too",
    "interface": "reads the plugin against the installed vLLM, with no engine",
    "sweep": "one short test of each architecture that the backend claims; only with -m sweep",
    BARE_MARKER: "the suite's bare starts",
    LAYOUTS_MARKER: "the suite's folder layouts",
    PROMISES_MARKER: "the suite's test of what the plugin lists as supported",
    LAST_MODE_MARKER: "a case of the suite that a default run has only in the last mode",
    SPARE_MARKER: "a case of the suite that another covers, so that a default run may leave it out",
    MIXED_MARKER: "a test of the suite whose requests the covering array's workload has too",
    ORDER_MARKER: "the test's place among its engine's: `first`, `early` or `last`",
    "vllm_engine": "a test's own engine: env, engine_args, shapes, bare and more",
    "vllm_experts": "the suite's tests for a model with experts",
    "vllm_pooling": "a test for both embedding and scoring models",
    "vllm_requires": "the capabilities that a test needs; use vllm_spyre_tests.requires",
    PROMPTS_MARKER: "runs for each 16 of the user's prompts, taken as `own_prompts`; a chat has `messages`",
    SCENARIOS_MARKER: "runs for each scenario file that suits the engine, taken as `scenario`",
}
_OPT_IN_MARKERS = ("slow", "full_model")
"""A test with one of these markers runs only if `-m` names the marker."""
_MARKERS_THAT_INCLUDE_SLOW = {
    "startup",
    "switches",
    "interface",
    "combinations",
    "compilation",
    "sweep",
    "ray",
    *DEPLOYMENT_MARKERS,
}
"""If `-m` names one of these markers, its slow tests run too."""


class Collection:
    """The hooks of pytest's collection."""

    def __init__(self, run: Run) -> None:
        self._run, self._session = run, run.session
        self._preview: list[str] = []
        words = run.config.getoption("vllm_explain")
        self._explanation = None if words is None else Explanation(words)

    @pytest.hookimpl(wrapper=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None, None, None]:
        """Parametrize a test by engine, which comes first in its id, and by the user's inputs.

        A parameter of None marks a test with nothing to run on, which is dropped later.
        """
        definition = metafunc.definition
        if SPEC_PARAMETER in metafunc.fixturenames:
            try:
                of_the_array = bool(definition.get_closest_marker("combinations"))
                params = [self._param(spec, of_the_array) for spec in self._specs_for(definition)]
            except UsageError as error:
                raise pytest.Collector.CollectError(str(error)) from None
            metafunc.parametrize(SPEC_PARAMETER, params or [pytest.param(None, id=NO_ENGINE)])
        if definition.get_closest_marker(PROMPTS_MARKER):
            metafunc.parametrize("own_prompts", list(self._prompts()) or [None])
        elif definition.get_closest_marker(SCENARIOS_MARKER):
            metafunc.parametrize("scenario", list(self._scenarios()) or [None])
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Iterator[None]:
        """Deselect and order the tests. pytest applies its own `-m` and `-k` at the `yield`."""
        run, session = self._run, self._session
        unmatched = notices.unmatched_patterns(session.settings, [*map(test_of, items)], SUITE)
        session.notices |= dict.fromkeys(unmatched)
        has_the_suite = {*SUITE.glob("test_*.py")} <= {item.path for item in items}
        items[:] = filter(_has_work, items)
        unasked, left_out = (
            [m for m in _OPT_IN_MARKERS if m not in config.getoption("markexpr")],
            set(),
        )
        named = _MARKERS_THAT_INCLUDE_SLOW & markers_named_in(config.getoption("markexpr"))
        running: set[tuple[str, Target]] = set()
        for item, (test, spec) in planned(items).items():
            function = item.nodeid.partition("[")[0]
            test = replace(test, is_a_further_case=(function, spec) in running)
            if self._explanation:
                self._explanation.add_collected(test, spec)
            if pace_rule(test, spec).outcome == "is slow":
                item.add_marker("slow")
            else:
                running.add((function, spec))
            may_be_slow = named & {*test.marks, *spec.marks}
            excluding_markers = set(unasked) - {"slow"} if may_be_slow else unasked
            if any(map(item.get_closest_marker, excluding_markers)):
                left_out.add(item)
        _deselect(config, items, lambda item: item in left_out)
        backends = {item: spec.backend.name for item, (_, spec) in planned(items).items()}
        default_tests = {
            item for item in backends if not any(map(item.get_closest_marker, _OPT_IN_MARKERS))
        }
        yield
        # A backend is whole if `-m` and `-k` have left out none of its default tests.
        if has_the_suite:
            run.whole_backends = {*backends.values()} - {
                backends[i] for i in default_tests - {*items}
            }
        _deselect(config, items, lambda item: item.nodeid in run.finished)  # for `--resume`
        if tests := planned(items):
            run.combines = any(is_of_the_array(*pair) for pair in tests.values())
            ordered = in_order(tests, run.targets, on_a_budget=run.deadline is not None)
            items[:] = [*(item for item in items if item not in tests), *ordered]

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None, None, None]:
        """Describe the plan for the end of `check --collect-only`, where `doctor` reads it."""
        items = session.items
        if self._explanation:
            session.items = []  # pytest would list them above the explanation
        yield
        session.items = items
        if self._run.from_cli and session.config.option.collectonly and not self._explanation:
            remarks = (f"NOTICE: {notice}" for notice in self._session.notices)
            tests = planned(session.items).values()
            arrays = self._session.combinations
            self._preview = [
                *notices.describe(tests),
                *(line for array in arrays for line in coverage.preview(array)),
                *notices.untested_switches(tests),
                *remarks,
            ]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line in self._preview:
            terminalreporter.line(PLAN_PREFIX + escape_for_terminal(line))
        for line in self._explanation.lines() if self._explanation else ():
            terminalreporter.line(escape_for_terminal(line))

    def _specs_for(self, definition: pytest.Item) -> Iterator[Target]:
        """Yield the test's planned targets, or the variations that `vllm_engine` asks for."""
        test, origin = test_of(definition), f"{definition.nodeid}: vllm_engine"
        marker = EngineMarker(definition, origin)
        if self._explanation:
            for target in self._run.targets:
                self._explanation.add_unless_it_applies(test, target)
        for base in (spec for spec in self._run.targets if applies(test, spec)):
            if not isinstance(base, EngineSpec):
                yield base
                continue
            for engine_options in marker.options_for(base):
                spec = with_options(base, engine_options, "suite" if test.suite_file else "user")
                # The options' label is their part of the engine's id.
                if self._by_id.setdefault(spec.id, spec) != spec:
                    raise UsageError(
                        f"{origin}: another engine is already called {engine_options.label!r}"
                    )
                yield self._by_id[spec.id]

    @functools.cached_property
    def _by_id(self) -> dict[str, Target]:
        """These are the planned targets, and the variations that tests have asked for so far."""
        return {target.id: target for target in self._run.targets}

    def _param(self, spec: Target, of_the_array: bool) -> object:
        for name in set(spec.marks) - MARKERS.keys():
            self._run.config.addinivalue_line("markers", f"{name}: from a model's entry")
        names = {*spec.marks, *(spec.marks_of_values if of_the_array else ())}
        marks = [getattr(pytest.mark, name) for name in sorted(names)]
        return pytest.param(spec, id=spec.id, marks=marks)

    def _prompts(self) -> Iterator[object]:
        settings = self._session.settings
        mark = getattr(pytest.mark, PROMPTS_MARKER)(file=str(settings.prompt_file))
        for numbers in prompt_batches(settings.prompts, self._session.specs):
            part = tuple(settings.prompts[number] for number in numbers)
            yield pytest.param(part, id=f"{numbers[0] + 1}to{numbers[-1] + 1}", marks=mark)

    def _scenarios(self) -> Iterator[object]:
        for path, scenario in self._session.settings.scenarios.items():
            name = re.sub(r"[^\w.-]", "_", path.stem, flags=re.ASCII)
            mark = getattr(pytest.mark, SCENARIOS_MARKER)(file=str(path))
            yield pytest.param(scenario, id=name, marks=mark)


def _has_work(item: pytest.Item) -> bool:
    """Return False if the test needs an engine or a user's input, and there is none for it."""
    if test_of(item).takes_input and not input_of(item):
        return False
    return SPEC_PARAMETER not in getattr(item, "fixturenames", ()) or bool(spec_of(item))


def _deselect(
    config: pytest.Config, items: list[pytest.Item], unwanted: Callable[[pytest.Item], bool]
) -> None:
    config.hook.pytest_deselected(items=list(filter(unwanted, items)))
    items[:] = itertools.filterfalse(unwanted, items)
