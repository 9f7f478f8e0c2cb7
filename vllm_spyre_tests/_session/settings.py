"""Reads a run's settings, and lets each feature, such as LoRA, validate its own part of them."""

from pathlib import Path

from vllm_spyre_tests._config.settings import Options, Settings
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge import registry


def read_settings(options: Options, folder: Path) -> Settings:
    """Raise `UsageError` for a bad setting, before an engine starts or an old report is moved."""
    settings = Settings(options, folder)
    settings.known_failures.refuse_unknown_findings(registry.codes(FEATURES))
    for model in (model for backend in settings.backends for model in settings.models(backend)):
        for feature in FEATURES:
            feature.check_settings(model)
    return settings
