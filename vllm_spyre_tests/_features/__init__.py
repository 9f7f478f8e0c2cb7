"""One module for each thing that a request or an engine can have beyond a plain prompt.

Each module defines one subclass of `base.Feature`, and `FEATURES` has an instance of each. The
packages that `base.py` imports never import `FEATURES`. They get it as an argument.
"""

import importlib
import pkgutil

from vllm_spyre_tests._features.base import Feature

_MODULES = [module.name for module in pkgutil.iter_modules(__path__)]
__all__ = ["FEATURES", "Feature", *_MODULES]

for _name in _MODULES:
    importlib.import_module(f"{__name__}.{_name}")

FEATURES = tuple(kind() for kind in sorted(Feature.__subclasses__(), key=lambda k: k.__module__))
