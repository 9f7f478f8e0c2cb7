"""What the kit reads from a collected test.

Its target, or spec, is what it runs on: the description of an engine, or the plugin's source.
"""

import shlex
from collections.abc import Iterable

import pytest

from vllm_spyre_tests._config.settings import Settings
from vllm_spyre_tests._plan.ordering import ORDER_MARKER
from vllm_spyre_tests._plan.selection import PROMPTS_MARKER, SCENARIOS_MARKER, Test
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._plan.targets import Target
from vllm_spyre_tests._pytest.options import SUITE
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.verdicts import Verdict

SPEC_PARAMETER = "_vllm_spec"
NO_ENGINE = "none"
"""This is the engine's name in the id of a test that no engine suits, until it is deselected."""
FINDING_KINDS = pytest.StashKey[tuple[str, ...]]()
"""These are the kinds of a test's findings (what the judge found wrong), in the order found."""


def spec_of(item: pytest.Item) -> Target | None:
    """Return what the test runs on, or None if it has no such parameter."""
    callspec = getattr(item, "callspec", None)
    return callspec.params.get(SPEC_PARAMETER) if callspec else None


def test_of(item: pytest.Item) -> Test:
    """Describe the test for the planner, under a name that leaves out the engine."""
    spec, marks = spec_of(item), list(item.iter_markers())
    prefix = f"[{spec.id if spec else NO_ENGINE}"
    return Test(
        name=item.name.replace(f"{prefix}]", "").replace(f"{prefix}-", "["),
        marks=frozenset(mark.name for mark in marks).union(
            f"{ORDER_MARKER}:{mark.args[0]}" for mark in marks if mark.name == ORDER_MARKER
        ),
        needs=frozenset(n for mark in marks if mark.name == "vllm_requires" for n in mark.args),
        suite_file=item.path.name if item.path.parent == SUITE else None,
    )


def planned(items: Iterable[pytest.Item]) -> dict[pytest.Item, tuple[Test, Target]]:
    """Map each item that has a target to its test and that target."""
    return {item: (test_of(item), spec) for item in items if (spec := spec_of(item))}


def input_of(item: pytest.Item) -> str | None:
    """Return the path of the user's prompt file or scenario file that the test runs, if any."""
    for mark in item.iter_markers():
        if mark.name in (PROMPTS_MARKER, SCENARIOS_MARKER) and "file" in mark.kwargs:
            return str(mark.kwargs["file"])
    return None


def is_of_the_array(test: Test, target: Target) -> bool:
    """Say whether the test runs on this target as one of the covering array."""
    return "combinations" in test.marks and bool(target.combination)


def rerun_command(item: pytest.Item, spec: Target, settings: Settings) -> str:
    option = item.config.getoption
    named = spec.check_options | {name: option(f"--vllm-{name}") for name in ("config", "base-url")}
    if option("--vllm-dtype") and isinstance(spec, EngineSpec):
        named["dtype"] = spec.setup.dtype
    if is_of_the_array(test_of(item), spec):  # Other options would give another array.
        named |= {n: ",".join(option(f"--vllm-{n}")) for n in ("model", "backend", "mode", "dtype")}
        named["strength"] = option("--vllm-strength")
    in_suite = test_of(item).suite_file
    command = ["vllm-spyre-tests", "check"] if in_suite else ["pytest", str(item.path)]
    for name, value in named.items():
        command += [f"--{name}" if in_suite else f"--vllm-{name}", str(value)] if value else []
    selection = item.name
    # Name only the prompt or scenario file that this test runs. An unchecked one gives exit code 5.
    for path, flag in settings.named_inputs.items():
        if str(path) == input_of(item):
            command += [flag if in_suite else flag.replace("--", "--vllm-"), str(path)]
            if flag == "--scenario":  # the id gets a number if two scenario files share a name
                selection = f"{item.name.partition('[')[0]} and {spec.id}"
    # Tests with these markers may run only if `-m` names the marker. Every engine's test has `e2e`.
    left_out = ("slow", "full_model", "interface")
    if marks := [mark for mark in left_out if item.get_closest_marker(mark)]:
        command += ["-m", " or ".join([*marks, "e2e"])]
    return shlex.join([*command, "-k", selection])


def serialize_result(recording: Recording, verdict: Verdict) -> list[str]:
    """Return what a test ran and its verdict as JSON, to send from an xdist worker or a fork."""
    return [record.model_dump_json(exclude_defaults=True) for record in (recording, verdict)]
