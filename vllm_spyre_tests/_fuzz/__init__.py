"""The fuzzer, which the command `fuzz` runs and from which the suite takes its random workloads.

`workloads.py` draws lists of requests, and `steering.py` keeps them away from known failures.
`search.py` runs them on engines until one goes wrong. Shrinking a failure is the job of `_triage`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"workloads": ["Workloads"]}
)
