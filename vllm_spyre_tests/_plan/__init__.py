"""Decide which engines a run covers, and which tests run on each. Nothing here starts one."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submodules=["planning", "selection", "switches", "thinning"],
    submod_attrs={
        "finding_switches": ["switches_in"],
        "planning": ["plan", "whole_plan"],
        "variations": ["with_options"],
    },
)
