"""The fuzzer draws random workloads, and searches for one that goes wrong."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"workloads": ["Workloads"]}
)
