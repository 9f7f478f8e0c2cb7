"""The entry of a known failure says where the fault is, when it happens, and what it shows.

Its tests still run, and count as `known_failure`, which pytest shows as `xfailed`. `--runxfail`
shows them as the failures that they are. A fault with two behaviours gets two entries with one
`id`. The summary has a notice for a pattern that matches no test, and for a plugin, hardware or
model that the kit does not find.

The engine is restarted after a test whose entry is a leak (a fault that makes later requests go
wrong), a crash or a hang. After any other entry, and after a crash or hang entry whose test pattern
is `*`, the engine is checked with a few plain requests (the probe) and kept. On hardware where a
start is costly the engine is also kept, and a test whose known failure is a leak, a crash or a hang
is skipped, unless `--runxfail` is given.

An entry in format 1, with `plugin` and `findings` at its top, is translated as it is read. Its
`message` and `symptom` still match the kit's own wording, which may change, so rewrite them as
`words` or `such_that`.
"""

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
    """The engines that have the fault. An empty list means all."""

    plugin: Annotated[str, AfterValidator(lambda name: canonicalize_name(name.strip()))]
    """The distribution at fault: the plugin, vLLM, or a library under them."""
    versions: str = ""
    """The versions that have the fault. A later release does not inherit the entry, so a fault that
    is fixed and then returns fails. The failure says that it was known before, and shows the
    `carried_failures` line to add to your configuration to apply the entry again.

    A pin with `==` also covers the development builds that follow that release, such as
    `2.6.4.dev3`, and the `0.1.dev1` of a clone without tags. It does so only if an entry of this id
    has `tests` or `shown_by`, since those tests notice when a build has fixed the fault.
    """
    hardware: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()
    modes: tuple[Mode, ...] = ()
    models: tuple[str, ...] = ()
    dtypes: tuple[Dtype, ...] = ()
    engines: tuple[str, ...] = ()
    """These patterns match the engine's part of a test's id, such as `*-server-bare`."""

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
    """The wrong behaviour. A finding must fit every key that is given."""

    findings: tuple[str, ...]
    """The codes of the findings (what the checks found wrong), or whole kinds, such as `logprob`
    for `logprob.mean`. With `leak`, the fault outlasts its test, and may show in the probe.
    """
    words: _Texts = ()
    """One of these texts is in the engine's exception or refusal, or in the name of a metric or of
    a dict or list that grew.
    """
    message: _Texts = ()
    """Each of these texts is in the kit's message. Only the migration from format 1 sets this."""
    such_that: FindingExpression | None = None
    """An expression about the finding's `position` and `prompt_position`, the `got` and
    `expected` of a wrong text, prompt or number, and the `error` of logprobs, or the tokens by
    which a batch exceeds its limit on size times length.
    """
    as_if: dict[Annotated[str, _one_of(SETTINGS, "setting")], NeighbourExpression] = {}
    """The wrong token is the right one for a request with these settings. Each value is an
    expression, in which `other` stands for any request of the test, as in `as_if.bad_words =
    "other.bad_words"`.
    """
    always: bool = False
    """If true, every other token of that output must fit `as_if` too, wherever `when` holds."""
    from_logprobs: bool = False
    """If true, a wrong token must come with or after a wrong logprob, unless the output has no
    logprobs.
    """
    config: dict[str, Constant] = {}
    """The engine is right for a model that has these values in its `config.json`. This key goes
    with `findings` alone.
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
    """One wrong behaviour of a released package. Entries with one id are retired (turned off)
    together.
    """

    id: str
    reason: str
    where: Where
    when: MomentExpression | None = None
    """The condition under which the fault shows. Elsewhere the engine must be right. Random
    workloads avoid the condition.
    """
    shows: Shows
    tests: tuple[str, ...] = ()
    """These patterns match a test's name and own parameters, such as `test_setting[min_p-*]`. Such
    a test must show the fault. If it passes, the kit fails it with the line that retires the entry.
    """
    sometimes: tuple[str, ...] = ()
    """In these tests the fault shows only with some models or timings, so a pass is no sign of a
    fix.
    """
    shown_by: tuple[str, ...] = ()
    """The whole ids of the tests in `sometimes` that do show the fault, as long as the model has
    its default settings.
    """
    misreads: tuple[Annotated[str, StringConstraints(pattern=r"^[\w.]+$")], ...] = ()
    """The engine gets these fields of `config.json` wrong. A model's [distinct copy](models.md) leaves
    them as they are, so that the fault hides no other.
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
