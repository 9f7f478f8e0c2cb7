"""Apply the allowances in the user's configuration to a stored test that ran without them.

A recording is the stored test, and its claims are what the engine is held to. The user may allow
more rounding error (`noise`), features that the engine refuses, and things the kit cannot read.
"""

from pathlib import Path

from vllm_spyre_tests._config import files, models
from vllm_spyre_tests._config.schema import Hardware, ModelSettings
from vllm_spyre_tests._records.recordings import Recording


class UserAllowances:
    """The keys `tolerance.noise`, `may_refuse` and `unreadable` of the file nearest to a folder."""

    def __init__(self, folder: Path) -> None:
        self._user = files.find(None, folder)

    def applied_to(self, recording: Recording) -> Recording:
        """Return the recording of a test, with those keys applied to the claims it is judged by."""
        claims = recording.claims
        for settings in self._settings_for(recording):
            if noise := settings.tolerance.noise:
                claims = claims.but(tolerance=claims.tolerance.but(noise=noise))
            if claims.may_refuse is not None:  # None already allows any deliberate refusal
                claims = claims.but(may_refuse=sorted({*claims.may_refuse, *settings.may_refuse}))
            claims = claims.but(unreadable=sorted({*claims.unreadable, *settings.unreadable}))
        return recording.model_copy(update={"claims": claims})

    def _settings_for(self, recording: Recording) -> list[ModelSettings]:
        """Return the user's settings for the hardware, then for the model. The later ones win."""
        content, model = self._user.content, recording.planned_model or recording.model
        section = content.hardware.get(recording.section, Hardware())
        entries = [*(content.models or ()), *section.add, *section.replace.values()]
        named = [*((entry.name or entry.id, entry) for entry in entries), *section.override.items()]
        return [
            section,
            *(
                entry_settings
                for name, entry_settings in named
                if model in (name, models.located(name, self._user))
            ),
        ]
