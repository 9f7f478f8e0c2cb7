"""The reference, which is what Hugging Face computes. Only this package runs transformers."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={"client": ["Reference"], "grammar": ["Grammar"], "shortlist": ["grouped_tail"]},
)
