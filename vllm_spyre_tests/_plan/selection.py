"""Each test applies to some engines, and on each of them it runs by default, is slow, or skips.

A slow test is left out unless `-m` names it. An id reads
`test_setting[eager-chunked-tiny-llama-top_k-churn]`: the engine, and then the test's own
parameters. A model that you name gets every test but the slow ones. For such a model, the tests of
start-up and of switches (the plugin's variables and vLLM's flags) are slow too.

On CPU, the default models run the whole suite in the last mode, which builds on the earlier ones.
The modes are static batching, continuous batching, chunked prefill and prefix caching. A test that
would only repeat the last mode's work in an earlier mode is slow there. That covers all of SmolLM2,
`tiny-granite` in chunks or sharded, the tests that are known to fail in every mode, and most of
`tiny-llama` in chunked mode. In a backend's third dtype, only the basic tests and those of the
model's own code run by default, and none for a model with `tests = "architecture"`. Naming a model
or a mode, on the command line or in a `models` list, turns these savings off. A default model is
also slow if the backend does not list its architecture as supported.

Where starts are costly, as on a Spyre card and on `rehearsal` (the card's code path on CPU), the
suite's tests that need an engine of their own are slow. Sharded (tensor-parallel) engines then run
in the last mode, offline at each size and through the server at the largest, unless you name the
modes. Outside the last mode, the engines for LoRA and speculation are slow everywhere.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm_spyre_tests._base.packages import installed_version
from vllm_spyre_tests._base.terms import MODE_CAPABILITIES, POOLING_KINDS, Capability, Mode
from vllm_spyre_tests._plan import deployments, on_devices, starts
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._plan.targets import Target
from vllm_spyre_tests._records.known_failures import KnownFailure, matches

PROMPTS_MARKER, SCENARIOS_MARKER = "vllm_prompts", "vllm_scenarios"
PROMISES_MARKER = "vllm_promises"
_KINDS = {"decoder", "embedding", "scoring", "encoder_decoder"}
_CAPABILITIES_FROM_MODES = frozenset().union(*MODE_CAPABILITIES.values())
_MODEL_CODE_MARKERS = {"architecture", "multimodal", "recurrent"}
_SLOW_IN_EARLIER_MODES = (
    "test_setting[*-last]",  # this is `test_setting[*-first]` with the batch in reverse order
    "test_sharded_server",  # each mode tests the server and sharding separately
)
_KEPT_IN_CHUNKED_MODE = (
    "test_setting[*-churn]",
    "test_structured_output[*-churn]",
    "test_unseeded_draws[cut]",
    "test_crossed[temperature]",
    "test_prompts_around_chunk_edges",
    "test_prompts_at_the_ends_of_odd_chunks",
    "test_pool_too_small_for_the_batch",
    "test_volume_limit_binds[first]",
    "test_preempted_again_and_again",
    "test_prompt_logprobs*",
    "test_nothing_grows_with_the_requests",
    "test_random_workload[0]",
    "test_concurrent_clients",
)
"""Prefix mode is chunked mode with a cache, so chunked mode needs only this sample of the tests."""


@dataclass(frozen=True, kw_only=True)
class Test:
    """What the kit reads from one of pytest's tests."""

    name: str
    """The name has the test's own parameters, and no engine: `test_setting[top_k-churn]`."""
    marks: frozenset[str]
    needs: frozenset[Capability]
    suite_file: str | None
    """This names the suite's file that has the test. It is None for a test of the user's own."""

    @property
    def takes_input(self) -> bool:
        """True if the test runs the user's prompts or scenarios (files of timed requests)."""
        return bool(self.marks & {PROMPTS_MARKER, SCENARIOS_MARKER})

    @property
    def is_of_starts(self) -> bool:
        """True for a test of the suite that is about the way that its engine is started."""
        return bool(self.suite_file and self.marks & {"startup", "switches"})

    @property
    def is_of_deployments(self) -> bool:
        """True for a test of the suite with a marker of `deployments.py`, such as `pipeline`."""
        return bool(self.suite_file and self.marks & deployments.MARKERS)

    def known_failures(self, spec: Target) -> list[KnownFailure]:
        return self._matching(spec.known_failures, spec)

    def failures_of_other_versions(self, spec: Target) -> list[KnownFailure]:
        return self._matching(spec.failures_of_other_versions, spec)

    def _matching(self, listed: Sequence[KnownFailure], spec: Target) -> list[KnownFailure]:
        function, bracket, rest = self.name.partition("[")
        # An entry may name whole test ids, which hold only for a model with its default settings.
        full_id = (
            f"{function}[{spec.id}{f'-{rest}' if bracket else ']'}"
            if spec.uses_default_settings
            else ""
        )
        here = (known for known in listed if known.where.has_engine(spec.id))
        return list(filter(None, (known.narrowed_to(self.name, full_id) for known in here)))


@dataclass(frozen=True)
class Selection:
    """How a test runs on one target. A slow test is left out unless `-m` names it."""

    slow: bool
    skip: str | None
    """This is the reason to skip the test, or None."""


def applies(test: Test, spec: Target) -> bool:
    """Say whether the test is collected for this target.

    A target is an engine, or a plugin's source. The test's markers choose the kind of model, the
    server and tensor parallelism. A bare start gives the engine no sizes, and an external engine is
    a server that someone else started.
    """
    marks = test.marks
    if not isinstance(spec, EngineSpec):
        return _applies_to_plugin_source(test, spec)
    if "interface" in marks or (spec.is_rehearsal and starts.BARE_MARKER not in marks):
        return False
    kinds = set(POOLING_KINDS) if "vllm_pooling" in marks else marks & _KINDS or {"decoder"}
    if starts.BARE_MARKER in marks:
        kinds = {"decoder", *POOLING_KINDS}
    return bool(
        spec.setup.kind in kinds
        and spec.purpose != ("the suite" if PROMPTS_MARKER in marks else "long prompts")
        and spec.server == bool("server" in marks or (spec.is_external and test.takes_input))
        and _is_in_its_tier(test, spec)
        and (spec.setup.multimodal or "multimodal" not in marks)
        and (spec.setup.recurrent or "recurrent" not in marks)
        and (spec.setup.tensor_parallel > 1 if "multi" in marks else spec.is_least_parallel)
        and (spec.is_external or test.needs & _CAPABILITIES_FROM_MODES <= spec.capabilities)
    )


def select(test: Test, spec: Target, runxfail: bool = False) -> Selection:
    """Decide whether a test that `applies` to this target is slow there, and whether it skips."""
    if not isinstance(spec, EngineSpec):
        slow = bool(spec.settings.named_models or spec.settings.modes)
    elif test.is_of_deployments:
        slow = _is_redundant_engine(spec) or deployments.is_slow(spec)
    elif _is_under_the_device_start_limit(test, spec):
        slow = (
            _is_redundant_engine(spec)
            or not on_devices.is_kept(spec)
            or _is_slow_for_the_tier(test, spec)
        )
    elif test.is_of_starts:
        slow = _is_redundant_engine(spec) or starts.is_slow(test.marks, spec)
    else:
        slow = _is_redundant_engine(spec) or _is_slow(test, spec) or _is_a_repeat(test, spec)
    return Selection(slow, _why_skip(test, spec, runxfail))


def _applies_to_plugin_source(test: Test, spec: Target) -> bool:
    if PROMISES_MARKER in test.marks:  # it tries the models and sizes that the vendor lists
        return not spec.skip_reason and bool(spec.backend.promises())
    return "interface" in test.marks and not spec.is_rehearsal


def _is_in_its_tier(test: Test, spec: EngineSpec) -> bool:
    """Say whether the test belongs to the model's tier, which is its setting `tests`."""
    # The sweep, one short test of each architecture, runs only if `-m` names it. The default
    # models get fuller tests instead.
    if "sweep" in test.marks:
        return (
            spec.settings.sweep
            and spec.in_last_mode
            and not (spec.is_default or spec.in_extra_dtype)
        )
    if spec.model.tests == "sweep":
        return False
    is_the_second_executor = spec.executor == "ray" and "mp" in spec.model.executors
    if is_the_second_executor and test.suite_file and not deployments.suits_ray(test.marks, spec):
        return False
    if spec.is_external and (test.is_of_deployments or test.is_of_starts):
        return False
    if test.is_of_deployments:
        return deployments.suits(test.marks, spec)
    if test.is_of_starts:
        return starts.suits(test.marks, spec)
    if spec.model.tests == "startup":
        return False
    if spec.model.tests == "architecture":
        # Of these models, only a quantised one shards differently, because of its scales.
        if "multi" in test.marks and not spec.checkpoint.quantized:
            return False
        return bool(test.marks & _MODEL_CODE_MARKERS)
    return spec.model.tests != "pressure" or "pressure" in test.marks


def _why_skip(test: Test, spec: Target, runxfail: bool) -> str | None:
    if spec.skip_reason:
        return spec.skip_reason
    if lacking := sorted(test.needs - spec.capabilities):
        external = spec.settings.base_url
        holder = "a running server cannot show" if external else f"{spec.backend.name} lacks"
        return f"{holder} the capability {lacking[0]}"
    for known in test.known_failures(spec) if spec.backend.costly_starts and not runxfail else ():
        if known.spoils_the_engine:  # it crashes, hangs, or corrupts later requests
            return f"the known failure {known.id} would cost a restart; --runxfail runs it"
    return None


def _is_under_the_device_start_limit(test: Test, spec: EngineSpec) -> bool:
    """Say whether `on_devices.py` decides if the default run starts this test's engine.

    It does for the suite's tests of a default model, on an accelerator whose dtypes and sizes the
    kit has found by trial, as on the backend `native`.
    """
    on_a_device = spec.backend.fits_itself and spec.backend.costly_starts and not spec.is_external
    return bool(on_a_device and spec.is_default and test.suite_file and not test.takes_input)


def _is_redundant_engine(spec: EngineSpec) -> bool:
    """Say whether other engines of the plan cover nearly all that this one would.

    Where starts are costly, the sharded engines that stay are each size in the last mode, and the
    largest size's server.
    """
    if spec.executor == "ray" and installed_version("ray"):
        return True
    if spec.in_extra_dtype and not (spec.in_last_mode or spec.settings.modes):
        return True
    backend, claimed = spec.backend, spec.backend.architectures(spec.setup)
    if (
        spec.is_default
        and claimed is not None
        and spec.checkpoint.architecture not in ("", *claimed)
    ):
        return True  # it would start only to be refused
    if (
        backend.costly_starts
        and spec.in_extra_dtype
        and (spec.server or not spec.is_least_parallel)
    ):
        return True
    if (
        not backend.costly_starts
        or spec.settings.modes
        or spec.is_least_parallel
        or spec.planned.skip_reason
    ):
        return False
    largest = max(
        size for size in spec.axes.tensor_parallel_sizes if size <= backend.device_count()
    )
    return not spec.in_last_mode or (spec.server and spec.setup.tensor_parallel < largest)


def _is_slow(test: Test, spec: EngineSpec) -> bool:
    """Say whether the model's tier or the cost of an extra engine makes the test slow.

    An extra engine has a `parent`, which is the planned engine whose options the test changes.
    """
    start_is_too_costly = spec.backend.costly_starts or (
        spec.capabilities_in_use and not spec.in_last_mode
    )
    return _is_slow_for_the_tier(test, spec) or bool(
        test.suite_file and spec.parent and start_is_too_costly
    )


def _is_slow_for_the_tier(test: Test, spec: EngineSpec) -> bool:
    """Say whether the test is more than a model with `tests = "basic"` or `"brief"` asks for."""
    tier = "all" if test.takes_input else spec.model.tests
    if tier == "basic":
        return "basic" not in test.marks and not test.is_of_starts
    return bool(test.suite_file and tier == "brief" and not test.marks & _MODEL_CODE_MARKERS)


def _is_a_repeat(test: Test, spec: EngineSpec) -> bool:
    """Say whether the test only repeats a default model's checks in an earlier mode or third dtype.

    `python -m faultbank --default-tier` plants faults, to show that the other tests are enough.
    """
    if not (spec.is_default and test.suite_file and spec.backend.hardware == "cpu"):
        return False
    if test.takes_input:
        return False
    if spec.in_extra_dtype and spec.setup.dtype not in spec.dtypes[:2]:
        is_plain = not (spec.parent or spec.server or spec.ranks > 1)
        tests_model_code = (
            test.marks & {"basic", *_MODEL_CODE_MARKERS} or spec.setup.kind != "decoder"
        )
        return spec.model.tests == "architecture" or not (is_plain and tests_model_code)
    if spec.in_last_mode:
        return False
    in_chunks = spec.setup.mode is Mode.CHUNKED
    if spec.model.tests == "basic":  # SmolLM2 is tested for its trained weights, not for a mode
        return True
    if spec.model.tests == "brief":
        return in_chunks or spec.setup.tensor_parallel > 1
    if any(known.tests and not known.where.modes for known in test.known_failures(spec)):
        return True  # it fails alike in every mode, and each time costs a restart
    if not in_chunks:
        return any(matches(pattern, test.name) for pattern in _SLOW_IN_EARLIER_MODES)
    stays = test.suite_file == "test_chunks.py" or test.marks & {"architecture", "recurrent"}
    return not (stays or any(matches(pattern, test.name) for pattern in _KEPT_IN_CHUNKED_MODE))
