"""This package finds or generates a model's files, and reads what they say about the model.

Start at `locate.fetch`, which turns a model's name into a folder. `contents` reads such a folder.

A generated model is written in three steps. A module below describes it, `weights` makes its random
tensors, and `folders` puts its files into the cache. These modules describe models:

- `tiny` has the four main test models, and `zoo` has small ones of many architectures.
- `miniature` shrinks a real model, and `by_type` makes one of any `model_type`.
- `distinct` copies a model so that no two of its sizes agree, and no field is at its default.
- `layouts` saves one model in many file formats, and `drafters` has the draft models.

`__all__` lists the modules that other packages may use. `parts` and `sensitivity` import torch, so
the pytest process must not import those two. The others import no numpy, torch or transformers
until a function needs it.
"""

__all__ = [
    "by_type",
    "contents",
    "distinct",
    "drafters",
    "folders",
    "generated",
    "hub",
    "layouts",
    "locate",
    "miniature",
    "mistral",
    "parts",
    "sensitivity",
    "variants",
    "weights",
    "zoo",
]
