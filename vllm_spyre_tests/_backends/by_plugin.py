"""Two of the built-in backends have another class when spyre-inference is installed."""

from vllm_spyre_tests._backends import spyre_inference
from vllm_spyre_tests._backends.base import Backend
from vllm_spyre_tests._backends.native import Native
from vllm_spyre_tests._backends.rehearsal import Rehearsal
from vllm_spyre_tests._base.packages import installed_version


def native() -> Backend:
    is_installed = installed_version(spyre_inference.PLUGIN)
    return spyre_inference.SpyreInference() if is_installed else Native()


def rehearsal() -> Backend:
    is_installed = installed_version(spyre_inference.PLUGIN)
    return spyre_inference.SpyreInferenceRehearsal() if is_installed else Rehearsal()
