"""Two of the built-in backends have another class when spyre-inference is installed."""

from vllm_spyre_tests._backends.base import Backend
from vllm_spyre_tests._backends.native import Native
from vllm_spyre_tests._backends.rehearsal import Rehearsal
from vllm_spyre_tests._backends.spyre_inference import (
    PLUGIN,
    SpyreInference,
    SpyreInferenceRehearsal,
)
from vllm_spyre_tests._base.packages import installed_version


def native() -> Backend:
    return SpyreInference() if installed_version(PLUGIN) else Native()


def rehearsal() -> Backend:
    return SpyreInferenceRehearsal() if installed_version(PLUGIN) else Rehearsal()
