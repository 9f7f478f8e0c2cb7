"""A test kit for vLLM hardware plugins.

The public surface is the names in `__all__`, `vllm_spyre_tests.compat` and the pytest plugin
`vllm_spyre_tests.plugin`. Modules that start with an underscore may change at any time.
Names load on first use, because pytest imports this package in every run.

PYTEST_DONT_REWRITE: the command imports this module before pytest does.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm_spyre_tests._backends.base import Backend, DevicesBusy, Promise
    from vllm_spyre_tests._backends.core import EngineSetup
    from vllm_spyre_tests._base.crossings import pairwise
    from vllm_spyre_tests._base.errors import UsageError
    from vllm_spyre_tests._base.packages import installed_version
    from vllm_spyre_tests._base.terms import (
        Capability,
        Dtype,
        Kind,
        Mode,
        Precision,
        Shapes,
        Tolerance,
    )
    from vllm_spyre_tests._judge.declaring import check
    from vllm_spyre_tests._judge.evidence import Evidence, Result
    from vllm_spyre_tests._pytest.fixture import Engine, assert_matches_reference, requires
    from vllm_spyre_tests._records.adapters import Adapter
    from vllm_spyre_tests._records.constraints import Constraint
    from vllm_spyre_tests._records.images import Image
    from vllm_spyre_tests._records.requests import Request
    from vllm_spyre_tests._records.support import Support
    from vllm_spyre_tests._records.transcripts import EngineFacts, EngineStep, Output, Transcript
    from vllm_spyre_tests._session.prompts import Prompts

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
    "Evidence",
    "Image",
    "Kind",
    "Mode",
    "Output",
    "Precision",
    "Promise",
    "Prompts",
    "Request",
    "Result",
    "Shapes",
    "Support",
    "Tolerance",
    "Transcript",
    "UsageError",
    "assert_matches_reference",
    "check",
    "installed_version",
    "pairwise",
    "requires",
]

_PUBLIC_NAME_MODULES = (
    "_base.errors",
    "_base.crossings",
    "_base.packages",
    "_base.terms",
    "_records.requests",
    "_records.transcripts",
    "_records.support",
    "_backends.base",
    "_judge.declaring",
    "_session.prompts",
    "_pytest.fixture",
)
"""These modules are imported in turn until one has the name, so the lightest come first."""


def __getattr__(name: str) -> Any:
    for module_name in _PUBLIC_NAME_MODULES if name in __all__ else ():
        if found := getattr(importlib.import_module(f"{__name__}.{module_name}"), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
