"""A test kit for vLLM hardware plugins.

The public surface is the names in `__all__`, `vllm_spyre_tests.compat` and the pytest plugin
`vllm_spyre_tests.plugin`. Modules that start with an underscore may change at any time.
Names load on first use, because pytest imports this package in every run.

PYTEST_DONT_REWRITE: the command imports this module before pytest does.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm_spyre_tests._backends.base import Backend, DevicesBusy, EngineSetup, installed_version
    from vllm_spyre_tests._data.adapters import Adapter
    from vllm_spyre_tests._data.errors import UsageError
    from vllm_spyre_tests._data.images import Image
    from vllm_spyre_tests._data.scenarios import Constraint, Request
    from vllm_spyre_tests._data.schedules import EngineStep
    from vllm_spyre_tests._data.terms import (
        Capability,
        Dtype,
        Kind,
        Mode,
        Precision,
        Shapes,
        Tolerance,
    )
    from vllm_spyre_tests._data.transcripts import EngineFacts, Output, Transcript
    from vllm_spyre_tests._pytest.api import assert_matches_reference, requires
    from vllm_spyre_tests._runs.engine import Engine
    from vllm_spyre_tests._runs.prompts import Prompts

__all__ = [
    "Adapter",
    "Backend",
    "Capability",
    "Constraint",
    "DevicesBusy",
    "Dtype",
    "Engine",
    "EngineFacts",
    "EngineSetup",
    "EngineStep",
    "Image",
    "Kind",
    "Mode",
    "Output",
    "Precision",
    "Prompts",
    "Request",
    "Shapes",
    "Tolerance",
    "Transcript",
    "UsageError",
    "assert_matches_reference",
    "installed_version",
    "requires",
]

_HOMES = {
    "_backends.base": ("Backend", "DevicesBusy", "EngineSetup", "installed_version"),
    "_data.adapters": ("Adapter",),
    "_data.errors": ("UsageError",),
    "_data.images": ("Image",),
    "_data.scenarios": ("Constraint", "Request"),
    "_data.schedules": ("EngineStep",),
    "_data.terms": ("Capability", "Dtype", "Kind", "Mode", "Precision", "Shapes", "Tolerance"),
    "_data.transcripts": ("EngineFacts", "Output", "Transcript"),
    "_pytest.api": ("assert_matches_reference", "requires"),
    "_runs.engine": ("Engine",),
    "_runs.prompts": ("Prompts",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
