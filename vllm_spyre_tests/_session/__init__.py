"""This package starts engines, and runs, records and judges tests. Begin at `session.py`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submodules=["scenario_fit"],
    submod_attrs={
        "extra_requests": ["probe_requests"],
        "inspections": ["inspect_sizes"],
        "references": ["References"],
        "services": ["Services", "service_environment"],
        "session": ["Session"],
        "settings": ["read_settings"],
    },
)
