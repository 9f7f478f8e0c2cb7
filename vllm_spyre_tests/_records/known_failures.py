"""A known failure is a fault that is on record, so that it does not fail the run. The kit [ships a
list](#the-shipped-list) of them, and you can add your own to the
[configuration](configuration.md#accept-known-failures-and-refusals).

Unlike pytest's `xfail`, an entry excuses only one wrong behaviour. It says `where` the fault is,
`when` it happens, and what it `shows`:

```toml
[[known_failures]]
id = "top-k-after-a-departure"
reason = "After another request leaves, top_k is skipped for one step."
where = { plugin = "sendnn-inference", versions = ">=2.6,<2.7" }
when = "request.top_k and left"  # the request has a top_k, and another has just ended
shows = { findings = ["token.pick"], as_if.top_k = "0" }  # its token is right for top_k = 0
tests = ["test_setting[top_k-churn]"]
```

The tests still run. pytest shows them as `xfailed` if they show that fault and no other, and
`--runxfail` shows them as plain failures. The summary warns of an entry that names a test, a
plugin, a kind of hardware or a model that the kit does not find.

After a known crash, hang or leak (a fault that makes later requests go wrong), the kit restarts the
engine. Where a start takes long, as on a card, it skips those tests instead, unless you pass
`--runxfail`.

An entry in the older format 1, with `plugin` and `findings` at its top, still loads. Its `message`
and `symptom` match the kit's own wording, which may change, so rewrite them as `words` or
`such_that`.
"""

# After any other entry, and after a crash or hang entry whose test pattern is `*`, the engine is
# checked with a few plain requests (the probe) and kept.

import re
from typing import Annotated, Any, Self

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from pydantic import (
    AfterValidator,
    BeforeValidator,
    StringConstraints,
    field_validator,
    model_validator,
)

from vllm_spyre_tests._base.errors import suggest
from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._base.terms import Dtype, Mode
from vllm_spyre_tests._records.conditions import (
    Constant,
    FindingExpression,
    MomentExpression,
    NeighbourExpression,
)
from vllm_spyre_tests._records.findings import CRASHES, LEAK, NOT_STARTED, Finding
from vllm_spyre_tests._records.migrations import known_failures_of_format_1
from vllm_spyre_tests._records.requests import SETTINGS


def matches(pattern: str, test: str) -> bool:
    """Say whether a test's name fits a pattern. Only `*` is special, since names have brackets."""
    return bool(re.fullmatch(re.escape(pattern).replace(r"\*", ".*"), test))


def _one_of(valid: tuple[str, ...], what: str) -> AfterValidator:
    def is_valid(word: str) -> str:
        if word not in valid:
            raise ValueError(f"unknown {what} {word!r}. {suggest(word, valid)}")
        return word

    return AfterValidator(is_valid)


_Texts = Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class Where(Record):
    """`where` says which engines have the fault. Only `plugin` is required, and a key that is left
    out matches everything.
    """

    plugin: Annotated[str, AfterValidator(lambda name: canonicalize_name(name.strip()))]
    """The distribution at fault: the plugin, vLLM, or a library under them."""
    versions: str = ""
    """The versions that have the fault, such as `>=2.6,<2.7`.

    If the entry's id has `tests` or `shown_by`, a pin with `==` also covers the development builds
    after that release, such as `2.6.4.dev3` after 2.6.3, and the `0.1.dev1` of a clone without
    tags. In any other version the fault fails its test, unless you list it in `carried_failures`.
    """
    hardware: tuple[str, ...] = ()
    """The kinds of hardware, such as `cpu` or `spyre`."""
    backends: tuple[str, ...] = ()
    """The names of the backends."""
    modes: tuple[Mode, ...] = ()
    """The modes of batching."""
    models: tuple[str, ...] = ()
    """The ids of the models."""
    dtypes: tuple[Dtype, ...] = ()
    """The dtypes of the engines."""
    engines: tuple[str, ...] = ()
    """Patterns for the engine's part of a test's id, such as `*-server-bare`."""

    @field_validator("versions")
    @classmethod
    def _is_a_range(cls, versions: str) -> str:
        SpecifierSet(versions)
        return versions

    def has_engine(self, engine: str) -> bool:
        return any(matches(pattern, engine) for pattern in self.engines or ["*"])

    def is_listed_for(self, version: str) -> bool:
        return SpecifierSet(self.versions).contains(version, prereleases=True)

    def is_followed_by(self, version: str) -> bool:
        """Say whether `version` is a development build on top of the pinned release.

        Any development build below 0.2 counts too, since a clone without tags is 0.1.dev1.
        """
        pins = [part.version for part in SpecifierSet(self.versions) if part.operator == "=="]
        try:
            installed, pin = Version(version), Version(pins[0].removesuffix(".*"))
        except (InvalidVersion, IndexError):
            return False
        same, next_patch = ((pin.major, pin.minor, pin.micro + step) for step in (0, 1))
        release = (installed.major, installed.minor, installed.micro)
        if installed.is_postrelease:
            return release == same
        return installed.is_devrelease and (release == next_patch or release < (0, 2))


class Shows(Record):
    """`shows` says what the fault looks like. A finding is excused only if it fits every key that
    is given.
    """

    findings: tuple[str, ...]
    """The [codes](checks.md) of the findings, as in the `codes` of `report.json`. A code's first
    part, such as `logprob`, stands for all that begin with it. Add `leak` if the fault also makes
    later requests go wrong.
    """
    words: _Texts = ()
    """One of these texts must be in the engine's exception or refusal, or in the name of the wrong
    metric or of the dict or list that grew.
    """
    message: _Texts = ()
    """Each of these texts must be in the kit's message. It is only for entries of format 1."""
    such_that: FindingExpression | None = None
    """A Python expression that must hold of the finding, such as `error < 0.5`. It can read the
    token's `position` or `prompt_position`, and `got` and `expected` for a wrong text, prompt or
    number. `error` is the error of the logprobs, or the tokens by which a batch exceeds its volume
    limit.
    """
    as_if: dict[Annotated[str, _one_of(SETTINGS, "setting")], NeighbourExpression] = {}
    """The wrong token must be the right one for a request with these settings. Each value is a
    Python expression, in which `other` stands for any request of the test. For example,
    `as_if.bad_words = "other.bad_words"` says that a request got another's bad words.
    """
    always: bool = False
    """If true, every other token of that output must fit `as_if` too, wherever `when` holds."""
    from_logprobs: bool = False
    """If true, a wrong token must come with or after a wrong logprob, unless the output has no
    logprobs.
    """
    config: dict[str, Constant] = {}
    """The answers must be right for a model with these values in its `config.json`. This key goes
    only with `findings`, and the entry may have no `when`.
    """

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.as_if and not {*self.findings} <= {"token", "token.pick", LEAK}:
            raise ValueError('as_if describes wrong picks, so its findings are ["token"]')
        if self.always and not self.as_if:
            raise ValueError("always needs as_if")
        return self

    def lists(self, finding: Finding) -> bool:
        return finding.code in self.findings or finding.kind in self.findings


class KnownFailure(Record):
    """An entry describes one wrong behaviour. A fault with two behaviours gets two entries with the
    same `id`.
    """

    id: str
    """The name by which reports, `retired_failures` and `carried_failures` refer to the fault."""
    reason: str
    """A sentence about what goes wrong, which reports show."""
    where: Where
    """[The engines](#where) that have the fault."""
    when: MomentExpression | None = None
    """[The condition](#when) under which the fault shows. At any other time the engine must be
    right. Random workloads avoid the condition.
    """
    shows: Shows
    """[The wrong behaviour](#shows) that is excused."""
    tests: tuple[str, ...] = ()
    """The tests that must show the fault, as names without their engine. `*` matches anything, as
    in `test_setting[min_p-*]`. If such a test passes, the kit fails it and prints the line that
    retires the entry.
    """
    sometimes: tuple[str, ...] = ()
    """The tests that show the fault only with some models or timings. They may pass."""
    shown_by: tuple[str, ...] = ()
    """The whole ids of those tests in `sometimes` that must show the fault, as long as the model
    has its default settings.
    """
    misreads: tuple[Annotated[str, StringConstraints(pattern=r"^[\w.]+$")], ...] = ()
    """The engine gets these fields of `config.json` wrong. A model's
    [distinct copy](models.md#distinct-copies) leaves them as they are, so that the fault hides no
    other.
    """

    @model_validator(mode="after")
    def _is_one_behaviour(self) -> Self:
        if self.shows.config and (
            self.when or self.shows.compact().keys() != {"findings", "config"}
        ):
            raise ValueError("config says all that is wrong, so it goes with findings alone")
        return self

    @property
    def spoils_the_engine(self) -> bool:
        """True for a leak, a crash or a hang, after which the next test needs a new engine."""
        kinds = {finding.partition(".")[0] for finding in self.shows.findings}
        return bool({LEAK, "crash", "hang"} & kinds)

    @property
    def stops_the_engine(self) -> bool:
        """True if the engine does not start as it was asked to, crashes or hangs."""
        kinds = {finding.partition(".")[0] for finding in self.shows.findings}
        return bool({*NOT_STARTED, *CRASHES} & kinds)

    @property
    def is_of_arithmetic(self) -> bool:
        """True if the fault moves logprobs or pooled results, beyond making them invalid."""
        of_numbers = (
            f for f in self.shows.findings if f.partition(".")[0] in ("logprob", "vector")
        )
        return any(not finding.endswith(".invalid") for finding in of_numbers)

    @property
    def is_in_every_test(self) -> bool:
        """True if any test may show the fault, so that a new engine would be no better."""
        return "*" in (*self.tests, *self.sometimes) and LEAK not in self.shows.findings

    def narrowed_to(self, test: str, default_id: str = "") -> "KnownFailure | None":
        """Return a copy with only the patterns that match this test, or None if none does.

        `default_id` is the test's whole id, if its model has the default settings.
        """
        tests, sometimes = (
            tuple(pattern for pattern in patterns if matches(pattern, test))
            for patterns in (self.tests, self.sometimes)
        )
        if not (tests or sometimes):
            return None
        tests += (test,) if default_id in self.shown_by else ()
        return self.model_copy(update={"tests": tests, "sometimes": sometimes, "shown_by": ()})


def _migrated(entries: Any) -> Any:
    """Translate entries of format 1, whose top-level keys now go under `where` and `shows`."""
    if not isinstance(entries, list | tuple):
        return entries
    migrated: list[Any] = []
    for index, entry in enumerate(entries):
        is_old = isinstance(entry, dict) and not entry.keys() & {"where", "when", "shows"}
        migrated += known_failures_of_format_1(entry, index) if is_old else [entry]
    return migrated


KnownFailures = Annotated[tuple[KnownFailure, ...], BeforeValidator(_migrated)]
