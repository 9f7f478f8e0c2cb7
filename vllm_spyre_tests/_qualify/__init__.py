"""The command `qualify`: which requests it sends, and when it stops."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs={"rounds": ["Rounds"]})
