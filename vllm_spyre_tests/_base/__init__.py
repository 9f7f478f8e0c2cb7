"""What every other part needs: the base of records, terms, errors, files and the log."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submodules=["covering", "files", "intervals", "log", "secrets"],
    submod_attrs={
        "cache": ["Cache"],
        "errors": ["NoReference", "NoRoom"],
        "options": ["EngineOptions"],
        "record": ["validate"],
    },
)
