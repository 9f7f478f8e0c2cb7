"""This package starts vLLM, sends it requests, and reads what it does.

A module whose name ends in `_child` is the entry point of a child process that imports vLLM.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submodules=["compilations", "hangs", "hooks", "server", "tracebacks", "trials", "vllm_api"],
    submod_attrs={
        "arguments": ["engine_arguments"],
        "base": ["NoAnswer", "StartFailed"],
        "calls": ["Calls"],
        "http": ["Driver"],
        "late_compilations": ["Compilations"],
        "observers": ["container_sizes"],
        "offline": ["OfflineEngine"],
        "payloads": ["Reply"],
        "server": ["RunningServer"],
    },
)
