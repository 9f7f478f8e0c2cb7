"""A test kit for vLLM hardware plugins.

The public surface is the names in `__all__`, `vllm_spyre_tests.compat` and the pytest plugin
`vllm_spyre_tests.plugin`. Modules that start with an underscore may change at any time.
Names load on first use, because pytest imports this package in every run.

PYTEST_DONT_REWRITE: the command imports this module before pytest does.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
