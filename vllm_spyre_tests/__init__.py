"""A test kit for vLLM hardware plugins.

The public surface is the names in `__all__`, `vllm_spyre_tests.compat` and the pytest plugin
`vllm_spyre_tests.plugin`. Modules that start with an underscore may change at any time.
Names load on first use, because pytest imports this package in every run.

PYTEST_DONT_REWRITE: the command imports this module before pytest does.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm_spyre_tests._backends.base import Backend, EngineSetup
    from vllm_spyre_tests._data.scenarios import Constraint, Request
    from vllm_spyre_tests._data.terms import Capability, Mode, Shapes
    from vllm_spyre_tests._data.transcripts import Transcript
    from vllm_spyre_tests._pytest.api import assert_matches_reference, requires

__all__ = [
    "Backend",
    "Capability",
    "Constraint",
    "EngineSetup",
    "Mode",
    "Request",
    "Shapes",
    "Transcript",
    "assert_matches_reference",
    "requires",
]

_HOMES = {
    "_backends.base": ("Backend", "EngineSetup"),
    "_data.scenarios": ("Constraint", "Request"),
    "_data.terms": ("Capability", "Mode", "Shapes"),
    "_data.transcripts": ("Transcript",),
    "_pytest.api": ("assert_matches_reference", "requires"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
