"""The kit's description (`EngineSpec`) of a server that someone else started, at `--base-url`."""

import functools
from collections.abc import Mapping, Sequence
from typing import ClassVar

from vllm_spyre_tests._backends.core import EngineSetup
from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.known_failures import KnownFailure
from vllm_spyre_tests._records.support import State
from vllm_spyre_tests._records.transcripts import EngineFacts

_ASSUMED_CAPABILITIES = {
    *(Capability.SEEDS, Capability.SEEDED_REPLAY, Capability.RAW_LOGPROBS),
    *(Capability.STRUCTURED_OUTPUT, Capability.POOLING, Capability.ENCODER_DECODER),
    *(Capability.QUANTIZED, Capability.PREEMPTION),
}
"""The server is taken to have these if `--backend` has them. Others need server flags."""


class ExternalServer(EngineSpec):
    """A running server, whose mode and sizes are unknown.

    Its plugin may not be the installed one.
    """

    is_external: ClassVar[bool] = True

    @property
    def mode_name(self) -> str:
        return "external"

    @property
    def starts(self) -> bool:
        return False

    def _why_unavailable(self) -> str | None:
        if self.server and not self.options.label:  # a label means a test wants other settings
            return None
        return "it needs control of the engine, and --base-url gives none"

    @property
    def capabilities(self) -> frozenset[Capability]:
        return super().capabilities & _ASSUMED_CAPABILITIES

    @property
    def declined(self) -> Mapping[str, State]:
        """This is empty, since what the installed platform refused or ignored may work here."""
        return {}

    @property
    def may_refuse(self) -> None:
        """None, in place of a list of what the engine may refuse, allows any deliberate refusal."""
        return None

    @functools.cached_property
    def known_failures(self) -> list[KnownFailure]:
        return []

    @functools.cached_property
    def failures_of_other_versions(self) -> list[KnownFailure]:
        return []

    @property
    def failures_to_avoid(self) -> Sequence[KnownFailure]:
        """Random workloads avoid every known crash, hang and leak, as the plugin is unknown."""
        return self.settings.known_failures.harmful

    def setup_that_ran(self, facts: EngineFacts) -> EngineSetup:
        """Return the planned mode and sizes, since the real ones are unknown."""
        return self.setup
