"""Triage finds a failure's smallest case and its layer, and writes files that reproduce it."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"literals": ["Literals"]}
)
