"""One module for each thing that a request or an engine can have beyond a plain prompt.

A module defines one subclass of `base.Feature`. It is found here, and becomes part of `Request`.
"""

import importlib
import pkgutil

from vllm_spyre_tests._features.base import Feature

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

FEATURES = tuple(sorted(Feature.__subclasses__(), key=lambda feature: feature.__module__))
