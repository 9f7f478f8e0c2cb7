"""Child processes that never outlive the run."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submodules=["machine"],
    submod_attrs={
        "children": ["Child", "ChildEnded", "LAUNCHER"],
        "containment": ["CONTAINED"],
        "services": ["Service"],
    },
)
