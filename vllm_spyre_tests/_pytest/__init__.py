"""pytest's hooks and fixtures. They read tests and options, and leave the running of engines to the
package `_session`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"items": ["planned"], "options": ["SUITE"]}
)
