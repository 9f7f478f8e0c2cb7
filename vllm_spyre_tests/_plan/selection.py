"""Not every test runs on every engine. On a given engine a test either runs, does not apply, or is
*slow*, which means that it is left out unless `-m` names `slow`.

A test's id has the engine and then the test's own parameters, as in
`test_setting[eager-chunked-tiny-llama-top_k-churn]`. To see why a test runs or not, give any words
of its id:

```sh
vllm-spyre-tests check --explain "test_chat continuous"
```

A default run has three parts.

1. The whole suite runs on one *main engine* for each mode. Tests that need a server, several
   workers or an engine of their own run only in the backend's last mode, which builds on the
   others. Those marked `pressure` also run in each mode that has its own scheduler. Chunked mode
   gets only one case of each test, because prefix mode runs all of its code.
2. Every other model gets the tests that depend on the model's own code, in the last mode. It gets
   one case of each test of batching. A model with recurrent layers gets all the cases, and also
   runs without a prefix cache.
3. The engines of the [covering array](#combinations) run one short workload each, so that
   everything else is tried in pairs.

If you name a model or a mode, it gets every test except the tests of start-up and those that are
slow everywhere. Where a start takes long, as on a card, the suite runs only on the main engines and
those of the covering array, unless you name the modes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from vllm_spyre_tests._base.packages import installed_version
from vllm_spyre_tests._base.terms import MODE_CAPABILITIES, POOLING_KINDS, Capability, Mode
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._plan.targets import Target
from vllm_spyre_tests._records.known_failures import KnownFailure
from vllm_spyre_tests._records.support import DEPLOYMENTS

PROMPTS_MARKER, SCENARIOS_MARKER = "vllm_prompts", "vllm_scenarios"
PROMISES_MARKER, BARE_MARKER, LAYOUTS_MARKER = "vllm_promises", "vllm_bare", "vllm_layouts"
LAST_MODE_MARKER, SPARE_MARKER = "vllm_last_mode", "vllm_spare"
MIXED_MARKER = "vllm_mixed"
DEPLOYMENT_MARKERS = frozenset({*DEPLOYMENTS, "control", "resources"} - {"ray", "expert_parallel"})
_KINDS = {"decoder", "embedding", "scoring", "encoder_decoder"}
_CAPABILITIES_FROM_MODES = frozenset().union(*MODE_CAPABILITIES.values())
_MODEL_CODE_MARKERS = frozenset({"architecture", "multimodal", "recurrent"})
_MARKERS_BY_TIER = {
    "architecture": _MODEL_CODE_MARKERS,
    "pressure": {"pressure"},
    "startup": {BARE_MARKER},
    "sweep": {"sweep"},
}
"""A model whose setting `tests` is one of these keys gets only the tests with one of its markers."""


@dataclass(frozen=True, kw_only=True)
class Test:
    """What the kit reads from one of pytest's tests."""

    name: str
    """The name has the test's own parameters, and no engine."""
    marks: frozenset[str]
    needs: frozenset[Capability]
    suite_file: str | None
    """This names the suite's file that has the test. It is None for a test of the user's own."""
    is_a_further_case: bool = False
    """This is True if the same function already runs on the engine, with other parameters."""

    @property
    def takes_input(self) -> bool:
        """True if the test runs the user's prompts or scenarios (files of timed requests)."""
        return bool(self.marks & {PROMPTS_MARKER, SCENARIOS_MARKER})

    @property
    def is_the_kits(self) -> bool:
        """True if both the test and its requests come with the kit, which may save on such tests."""
        return bool(self.suite_file) and not self.takes_input

    @property
    def is_of_starts(self) -> bool:
        """True for a test of the suite that is about the way that its engine is started."""
        return bool(self.suite_file and self.marks & {"startup", "switches", "compilation"})

    @property
    def is_of_deployments(self) -> bool:
        """True for a test of the suite that has a marker such as `pipeline` or `control`."""
        return bool(self.suite_file and self.marks & DEPLOYMENT_MARKERS)

    @property
    def kinds(self) -> set[str]:
        """The test is for these kinds of model."""
        if "combinations" in self.marks:
            return _KINDS
        if named := _KINDS & self.marks:
            return named
        if BARE_MARKER in self.marks:
            return {"decoder", *POOLING_KINDS}
        return {*POOLING_KINDS} if "vllm_pooling" in self.marks else {"decoder"}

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
class Rule:
    """One row of the table. The first rule whose condition holds decides."""

    outcome: Literal["runs", "is slow", "does not apply"]
    reason: str
    holds: Callable[[Test, EngineSpec], object]


def _omit(reason: str, holds: Callable[[Test, EngineSpec], object]) -> Rule:
    return Rule("does not apply", reason, holds)


def _slow(reason: str, holds: Callable[[Test, EngineSpec], object]) -> Rule:
    return Rule("is slow", reason, holds)


def _runs(reason: str, holds: Callable[[Test, EngineSpec], object]) -> Rule:
    return Rule("runs", reason, holds)


_APPLIES = _runs("its markers fit the engine", lambda test, spec: True)
FITTING_RULES = (
    _omit("it reads the plugin, and needs no engine", lambda test, spec: "interface" in test.marks),
    _runs(
        "the engine is one of the covering array",
        lambda test, spec: "combinations" in test.marks and spec.combination,
    ),
    _omit("the engine is not in the covering array", lambda test, _: "combinations" in test.marks),
    _omit(
        "only the covering array has this engine, for the tests marked `combinations`",
        lambda test, spec: spec.parent or spec.purpose in ("combination", "rehearsal"),
    ),
    _omit(
        "the test and the engine differ in whether they use the server",
        lambda test, spec: (
            spec.server != bool("server" in test.marks or (spec.is_external and test.takes_input))
        ),
    ),
    _omit(
        "tests marked `multi` need several workers, and the others run on the fewest",
        lambda test, spec: (
            spec.setup.tensor_parallel == 1 if "multi" in test.marks else not spec.is_least_parallel
        ),
    ),
    _omit("it is for another kind of model", lambda test, spec: spec.setup.kind not in test.kinds),
    _omit(
        "the model's setting `tests` names other markers",
        lambda test, spec: (
            (wanted := _MARKERS_BY_TIER.get(spec.model.tests))
            and test.marks.isdisjoint(wanted)
            and not (BARE_MARKER in test.marks and spec.model.bare_starts)
            and not ("vllm_experts" in test.marks and spec.model.tests == "architecture")
        ),
    ),
    _omit(
        "the model takes no images",
        lambda test, spec: "multimodal" in test.marks and not spec.setup.multimodal,
    ),
    _omit(
        "the model has no recurrent layers",
        lambda test, spec: "recurrent" in test.marks and not spec.setup.recurrent,
    ),
    _omit(
        "the mode lacks a capability that the test requires",
        lambda test, spec: (
            not spec.is_external and not test.needs & _CAPABILITIES_FROM_MODES <= spec.capabilities
        ),
    ),
    _omit(
        "your long prompts have an engine of their own",
        lambda test, spec: (
            spec.purpose == ("the suite" if PROMPTS_MARKER in test.marks else "long prompts")
        ),
    ),
    _omit(
        "the sweep runs with `-m sweep`, once for each architecture that is not a default model",
        lambda test, spec: (
            "sweep" in test.marks
            and (
                not (spec.settings.sweep and spec.in_last_mode)
                or spec.is_default
                or spec.in_extra_dtype
            )
        ),
    ),
    _runs("it is yours", lambda test, spec: not test.suite_file),
    _omit(
        "the other models are sharded by the covering array",
        lambda test, spec: "multi" in test.marks and _is_of_the_zoo(test, spec),
    ),
    _omit(
        "each of Ray's workers imports vLLM anew, so Ray gets only the main model's sharded tests",
        lambda test, spec: (
            spec.executor == "ray"
            and "mp" in spec.model.executors
            and (
                test.is_of_starts
                or "data_parallel" in test.marks
                or (spec.is_default and not _is_main_model_at_its_fullest(spec))
            )
        ),
    ),
    _runs(
        "its markers fit the engine",
        lambda test, spec: not (test.is_of_starts or test.is_of_deployments),
    ),
    # The rest is for the tests that are about the engine itself, and not about the model.
    _omit("a running server cannot be started or managed", lambda test, spec: spec.is_external),
    _omit(
        "it is about the engine, so the first dtype will do", lambda _, spec: spec.in_extra_dtype
    ),
    _omit(
        "a start with no sizes is for a model that you name, a full-size one or one with `bare_starts`",
        lambda test, spec: BARE_MARKER in test.marks and not _may_start_bare(spec),
    ),
    _runs(
        "with no sizes given, this mode starts in a way of its own",
        lambda test, spec: BARE_MARKER in test.marks and spec.has_a_distinct_bare_start,
    ),
    _omit(
        "it is about the engine, so the last mode will do",
        lambda test, spec: (
            not spec.in_last_mode and not (test.is_of_deployments and spec.settings.modes)
        ),
    ),
    _omit(
        "the layouts are those of a built-in model",
        lambda test, spec: LAYOUTS_MARKER in test.marks and not spec.is_generated,
    ),
    _omit(
        "of the default models, the one marked `experts` stands for all that have them",
        lambda test, spec: (
            "vllm_experts" in test.marks
            and spec.is_default
            and not ("experts" in spec.model.marks and spec.claims_its_architecture)
        ),
    ),
    _omit(
        "it is about the engine, so a model that gets every test will do",
        lambda test, spec: spec.model.tests in ("basic", "brief") and BARE_MARKER not in test.marks,
    ),
    _APPLIES,
)
"""These rules say whether a test is collected for a planned engine."""

PACE_RULES = (
    _slow(
        "the budget of starts leaves this engine out",
        lambda test, spec: "combinations" in test.marks and spec.over_budget,
    ),
    _runs("the engine is one of the covering array", lambda test, _: "combinations" in test.marks),
    _slow(
        "each of Ray's workers imports vLLM anew",
        lambda test, spec: spec.executor == "ray" and installed_version("ray"),
    ),
    _slow(
        "the backend does not list this architecture, so it would only refuse it",
        lambda test, spec: spec.is_default and not spec.claims_its_architecture,
    ),
    _slow(
        "a dtype after the first runs in the last mode",
        lambda test, spec: spec.in_extra_dtype and not (spec.in_last_mode or spec.settings.modes),
    ),
    _slow(
        "the model's setting `tests` asks only for the basic tests",
        lambda test, spec: (
            spec.model.tests == "basic"
            and not (test.takes_input or test.is_of_starts or "basic" in test.marks)
        ),
    ),
    _runs(
        "it is yours, or it runs your prompts or scenarios", lambda test, _: not test.is_the_kits
    ),
    _slow(
        "the model's setting `tests` asks only for the tests that depend on the model",
        lambda test, spec: (
            spec.model.tests == "brief" and test.marks.isdisjoint(_MODEL_CODE_MARKERS)
        ),
    ),
    _slow(
        "a model or a mode that you name gets the tests of start-up only if `-m` names them",
        lambda test, spec: (
            test.is_of_starts
            and not (spec.model.bare_starts if BARE_MARKER in test.marks else spec.is_default)
        ),
    ),
    _slow(
        "the device compiles for each new length, so it gets the basic tests and the covering array",
        lambda test, spec: (
            spec.backend.compiles_each_length
            and spec.backend.costly_starts
            and "basic" not in test.marks
        ),
    ),
    _runs(
        "one engine goes without speed-ups, from a cold compile cache and then from a warm one",
        lambda test, spec: "compilation" in test.marks,
    ),
    _slow(
        "starts are costly here, so the suite runs on the main engines and the covering array",
        lambda test, spec: spec.backend.costly_starts and not _is_worth_a_costly_start(spec),
    ),
    _slow(
        "deployments cost several processes, and the covering array has them",
        lambda test, spec: (
            test.is_of_deployments
            and (
                spec.server
                or spec.ranks > 1
                or spec.setup.multimodal
                or spec.capabilities_in_use - spec.planned.capabilities_in_use
            )
        ),
    ),
    _slow(
        "the covering array pairs start-up with tensor parallelism",
        lambda test, spec: test.is_of_starts and not spec.is_least_parallel,
    ),
    _slow(
        "the engines for LoRA and speculation start in the last mode",
        lambda test, spec: spec.parent and spec.capabilities_in_use and not spec.in_last_mode,
    ),
    _slow(
        "a model that you name, or a second one of a type, gets its distinct copy only on request",
        lambda test, spec: (
            spec.options.distinct is not None
            and (not spec.is_default or "second_of_its_type" in spec.model.marks)
        ),
    ),
    _slow(
        "it only shows a known failure, which the model's other distinct copy is spared",
        lambda test, spec: spec.options.with_misread_fields,
    ),
    _runs("you named the model or the mode", lambda test, spec: not spec.is_default),
    _slow(
        "another case of this test covers it, and no known failure can hide a fault there",
        lambda test, spec: (
            SPARE_MARKER in test.marks
            and all(known.is_in_every_test for known in test.known_failures(spec))
        ),
    ),
    _slow(
        "a dtype after the first runs on a model's plain engine, and the covering array has the rest",
        lambda test, spec: spec.in_extra_dtype and not spec.is_plain,
    ),
    _slow(
        "a third dtype gets the tests that depend on the model, and not for the zoo",
        lambda test, spec: (
            spec.in_extra_dtype
            and spec.setup.dtype not in spec.dtypes[:2]
            and spec.setup.kind == "decoder"
            and (spec.model.tests == "architecture" or test.marks.isdisjoint(_MODEL_CODE_MARKERS))
        ),
    ),
    _slow(
        "the model has no state beside its KV cache, so one case of each test will do",
        lambda test, spec: (
            test.is_a_further_case
            and "architecture" in test.marks
            and spec.model.tests == "architecture"
            and not spec.setup.recurrent
        ),
    ),
    _slow(
        "this engine runs the covering array's workload, which does the same",
        lambda test, spec: (
            MIXED_MARKER in test.marks
            and spec.combination
            and not (spec.is_main or spec.setup.recurrent)
        ),
    ),
    _runs(
        "the last mode builds on the others, but for how it keeps a recurrent state",
        lambda test, spec: spec.in_last_mode or "recurrent" in test.marks,
    ),
    _slow(
        "another case of this test covers it, so it runs only in the last mode",
        lambda test, spec: LAST_MODE_MARKER in test.marks,
    ),
    _slow(
        "it has a known failure in every mode, which costs a restart, so it runs in the last",
        lambda test, spec: any(k.tests and not k.where.modes for k in test.known_failures(spec)),
    ),
    _slow(
        "prefix mode runs this mode's code with a cache, so one case of each test will do here",
        lambda test, spec: test.is_a_further_case and _is_within_prefix_mode(spec),
    ),
    _runs("the whole suite runs on each mode's main engine", lambda test, spec: spec.is_main),
    _runs(
        "the mode has a scheduler of its own",
        lambda test, spec: (
            "pressure" in test.marks and not (spec.server or _is_within_prefix_mode(spec))
        ),
    ),
    _slow(
        "it runs in the last mode, and the covering array pairs this one", lambda test, spec: True
    ),
)
"""These rules say whether a collected test is part of the default run."""


def _is_of_the_zoo(test: Test, spec: EngineSpec) -> bool:
    return spec.model.tests in ("architecture", "brief") and test.marks.isdisjoint(
        {"vllm_experts", "multimodal"}
    )


def _is_within_prefix_mode(spec: EngineSpec) -> bool:
    return spec.setup.mode is Mode.CHUNKED and Mode.PREFIX in spec.axes.modes


def _is_main_model_at_its_fullest(spec: EngineSpec) -> bool:
    return spec.model.tests == "all" and spec.in_last_mode and not spec.in_extra_dtype


def _may_start_bare(spec: EngineSpec) -> bool:
    model = spec.model
    is_named_or_full_size = not spec.is_default or "full_model" in model.marks
    return (
        model.bare_starts
        or model.tests == "startup"
        or (model.tests == "all" and is_named_or_full_size)
    )


def _is_worth_a_costly_start(spec: EngineSpec) -> bool:
    """Say whether the engine is a main one, or a planned one that the user asked for by name."""
    if spec.parent:
        return False
    if spec.settings.modes or spec.is_external or spec.is_main:
        return True
    is_asked_for = not spec.is_default or {"slow", "full_model"} & {*spec.model.marks}
    return bool(is_asked_for and spec.in_last_mode and (spec.is_plain or not spec.in_extra_dtype))


def _first(rules: Sequence[Rule], test: Test, spec: EngineSpec) -> Rule:
    return next(rule for rule in rules if rule.holds(test, spec))


def fitting_rule(test: Test, target: Target) -> Rule:
    """Return the rule that says whether the test is collected for this planned target."""
    if isinstance(target, EngineSpec):
        return _first(FITTING_RULES, test, target)
    if PROMISES_MARKER in test.marks:  # it tries the models and sizes that the vendor lists
        fits = not target.skip_reason and bool(target.backend.promises())
    else:
        fits = "interface" in test.marks and not target.is_rehearsal
    return _APPLIES if fits else _omit("this is the plugin's source, and no engine", _APPLIES.holds)


def applies(test: Test, target: Target) -> bool:
    return fitting_rule(test, target).outcome == "runs"


def pace_rule(test: Test, target: Target) -> Rule:
    """Return the rule that says whether a test that `applies` to this target is slow there."""
    if isinstance(target, EngineSpec):
        return _first(PACE_RULES, test, target)
    if target.settings.named_models or target.settings.modes:
        return _slow("you named a model or a mode, and it reads only the plugin", _APPLIES.holds)
    return _APPLIES


def why_skip(test: Test, target: Target, runxfail: bool = False) -> str | None:
    """Say why the test skips on this target before anything starts, or return None."""
    return next(_reasons_to_skip(test, target, runxfail), None)


def _reasons_to_skip(test: Test, spec: Target, runxfail: bool) -> Iterator[str]:
    if spec.skip_reason:
        yield spec.skip_reason
    for lacking in sorted(test.needs - spec.capabilities):
        external = spec.settings.base_url
        holder = "a running server cannot show" if external else f"{spec.backend.name} lacks"
        yield f"{holder} the capability {lacking}"
    for known in test.known_failures(spec) if spec.backend.costly_starts and not runxfail else ():
        if known.spoils_the_engine:  # it crashes, hangs, or corrupts later requests
            yield f"the known failure {known.id} would cost a restart; --runxfail runs it"
