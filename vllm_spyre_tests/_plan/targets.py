"""What a test runs on: an engine (`spec.py`), or the plugin's source with no engine at all."""

import functools
from dataclasses import dataclass, field
from typing import Literal, Self

from vllm_spyre_tests._backends.base import Backend
from vllm_spyre_tests._backends.core import EngineSetup
from vllm_spyre_tests._base.covering import Row
from vllm_spyre_tests._base.terms import Capability, Reading
from vllm_spyre_tests._config.settings import Settings
from vllm_spyre_tests._records.known_failures import KnownFailure
from vllm_spyre_tests._records.recordings import PLUGIN_MODE

Purpose = Literal[
    "all tests", "the suite", "long prompts", "combination", "rehearsal", "vllm_runner"
]
"""Why a target is in the plan.

- If the user's prompts do not fit an engine's shapes (sizes such as `max_model_len`), that
  engine runs only "the suite" of built-in tests, and a larger one runs the "long prompts".
- A "combination" is in a mode that only the covering array has for its model.
- A "rehearsal" is on a backend that the user did not choose. A default run adds it, to reach on
  CPU the code that only a device would run.
- The fixture "vllm_runner" makes an engine for one test. That test derives no lengths from the
  shapes, so the engine's sizes are not read back.
"""


@dataclass(frozen=True, kw_only=True)
class Target:
    """The base class has what pytest and the reports need to know of any target."""

    backend: Backend
    settings: Settings
    purpose: Purpose = "all tests"
    combination: Row = field(default_factory=dict, compare=False)
    """If this is an engine of the covering array (`combinations.py`), it has these values."""
    marks_of_values: tuple[str, ...] = field(default=(), compare=False)
    """Those values give these markers to the engine's tests that are marked `combinations`."""

    @property
    def id(self) -> str:
        """This comes first in the brackets of a test's id."""
        raise NotImplementedError

    @property
    def marks(self) -> list[str]:
        """Every test on this target gets these pytest markers."""
        hardware = self.backend.hardware
        return [hardware] if hardware in ("cpu", "spyre") else []

    @property
    def check_options(self) -> dict[str, str]:
        """These options of the `check` command bring this target into the plan."""
        return {"backend": self.backend.name}

    @property
    def planned(self) -> Self:
        """This is the target as planned, before any test changed its options."""
        return self

    @property
    def starts(self) -> bool:
        """True if the kit starts an engine for this target's tests."""
        return False

    @property
    def is_rehearsal(self) -> bool:
        return self.purpose == "rehearsal"

    @property
    def uses_default_settings(self) -> bool:
        """True if the user's configuration does not mention the model."""
        return False

    @property
    def capabilities(self) -> frozenset[Capability]:
        return frozenset(self.backend.capabilities)

    @property
    def unreadable(self) -> frozenset[Reading]:
        """The backend or the user excuses the kit from reading these, such as `"metrics"`."""
        return frozenset(self.backend.unreadable)

    @property
    def start_timeout(self) -> float:
        return self.settings.timeouts.start or self.backend.start_timeout

    @functools.cached_property
    def skip_reason(self) -> str | None:
        """This says why the target's tests cannot run on this machine, or is None."""
        return self._why_unavailable()

    def _why_unavailable(self) -> str | None:
        reason = self.backend.unavailable()
        return reason and f"{self.backend.name} is not available: {reason}"

    @functools.cached_property
    def known_failures(self) -> list[KnownFailure]:
        return self.settings.known_failures.on(self.backend, *self._setup_and_model)

    @functools.cached_property
    def failures_of_other_versions(self) -> list[KnownFailure]:
        """These entries would apply if another version of their package were installed."""
        return self.settings.known_failures.of_other_versions(self.backend, *self._setup_and_model)

    @property
    def _setup_and_model(self) -> tuple[EngineSetup, str]:
        """A known failure's `where` is matched against these."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class PluginSource(Target):
    """The target of the tests marked `interface`, which read the plugin and start no engine."""

    @property
    def id(self) -> str:
        return f"{self.backend.name}-{PLUGIN_MODE}"

    @property
    def unreadable(self) -> frozenset[Reading]:
        """Users set `unreadable` for each model, so only what every model lists counts here."""
        models = [] if self.is_rehearsal else self.settings.models(self.backend)
        lists = [set(model.entry.unreadable) for model in models]
        return super().unreadable | (set.intersection(*lists) if lists else set())

    @property
    def _setup_and_model(self) -> tuple[EngineSetup, str]:
        backend = self.backend
        setup = EngineSetup(mode=backend.modes[0], shapes=backend.shapes, dtype=backend.dtypes[0])
        return setup, backend.plugin  # the plugin's name stands in for a model's
