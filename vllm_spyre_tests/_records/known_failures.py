"""A known failure: where it is, when it happens, and what it shows."""

import re
from typing import Annotated, Any, Self

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, BeforeValidator, field_validator, model_validator

from vllm_spyre_tests._base.errors import suggest
from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._base.terms import Dtype, Mode
from vllm_spyre_tests._records.conditions import Constant, OfAFinding, OfAMoment, OfANeighbour
from vllm_spyre_tests._records.findings import LEAK, Finding
from vllm_spyre_tests._records.migrations import known_failures_of_format_1
from vllm_spyre_tests._records.scenarios import SETTINGS


def matches(pattern: str, test: str) -> bool:
    """Only `*` is special, since a test's name has brackets."""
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
    hardware: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()
    modes: tuple[Mode, ...] = ()
    models: tuple[str, ...] = ()
    dtypes: tuple[Dtype, ...] = ()
    engines: tuple[str, ...] = ()
    """Patterns on the engine's part of a test's id, such as `*-server-bare`."""

    @field_validator("versions")
    @classmethod
    def _is_a_range(cls, versions: str) -> str:
        SpecifierSet(versions)
        return versions

    def has_engine(self, engine: str) -> bool:
        return any(matches(pattern, engine) for pattern in self.engines or ["*"])

    def is_listed_for(self, version: str) -> bool:
        return SpecifierSet(self.versions).contains(version, prereleases=True)

    def is_carried_to(self, version: str) -> bool:
        """A pin says where it was seen, and not where it ends, as a range does.

        A clone without tags calls itself 0.1.dev1, and is taken to be later too.
        """
        pins = [part.version for part in SpecifierSet(self.versions) if part.operator == "=="]
        try:
            installed = Version(version)
        except InvalidVersion:
            return False
        if not pins or self.is_listed_for(version):
            return False
        untagged = installed.is_devrelease and installed.release < (0, 2)
        return untagged or Version(installed.base_version) >= Version(pins[0].removesuffix(".*"))


class Shows(Record):
    """The wrong behaviour. A finding must fit every key that is given."""

    findings: tuple[str, ...]
    """Codes, or whole kinds. With `leak` it outlasts its test, and may show in the probe."""
    words: _Texts = ()
    """One of these is in the engine's own words."""
    message: _Texts = ()
    """Each of these is in the kit's message. Only the migration from format 1 gives it."""
    such_that: OfAFinding | None = None
    as_if: dict[Annotated[str, _one_of(SETTINGS, "setting")], OfANeighbour] = {}
    """The wrong token is the right one for a request with these settings."""
    always: bool = False
    """So is every other token of that output, wherever `when` holds."""
    from_logprobs: bool = False
    """A wrong pick comes with or after a wrong logprob, unless the output has none to tell by."""
    config: dict[str, Constant] = {}
    """All is right for the model that has these values in its `config.json`."""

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
    """One wrong behaviour of a released package. Entries with one id are retired together."""

    id: str
    reason: str
    where: Where
    when: OfAMoment | None = None
    """Outside it, the engine must be right. Random workloads keep out of it."""
    shows: Shows
    tests: tuple[str, ...] = ()
    """Patterns on a test's name and own parameters, such as `test_setting[min_p-*]`."""
    sometimes: tuple[str, ...] = ()
    """Tests in which it shows only with some models or timings, so a pass is no sign of a fix."""

    @model_validator(mode="after")
    def _is_one_behaviour(self) -> Self:
        if self.shows.config and (
            self.when or self.shows.compact().keys() != {"findings", "config"}
        ):
            raise ValueError("config says all that is wrong, so it goes with findings alone")
        return self

    @property
    def spoils_the_engine(self) -> bool:
        """The next test would need a new one."""
        kinds = {finding.partition(".")[0] for finding in self.shows.findings}
        return bool({LEAK, "crash", "hang"} & kinds)

    @property
    def is_in_every_test(self) -> bool:
        """A new engine would then be no better for the next one."""
        return "*" in (*self.tests, *self.sometimes) and LEAK not in self.shows.findings

    def narrowed_to(self, test: str) -> "KnownFailure | None":
        """With only the patterns that match this test, or None if there are none."""
        tests, sometimes = (
            tuple(pattern for pattern in patterns if matches(pattern, test))
            for patterns in (self.tests, self.sometimes)
        )
        if not (tests or sometimes):
            return None
        return self.model_copy(update={"tests": tests, "sometimes": sometimes})


def _migrated(entries: Any) -> Any:
    """What format 1 has at the top of an entry, format 2 has under `where` and `shows`."""
    if not isinstance(entries, list | tuple):
        return entries
    migrated: list[Any] = []
    for index, entry in enumerate(entries):
        is_old = isinstance(entry, dict) and not entry.keys() & {"where", "when", "shows"}
        migrated += known_failures_of_format_1(entry, index) if is_old else [entry]
    return migrated


KnownFailures = Annotated[tuple[KnownFailure, ...], BeforeValidator(_migrated)]
