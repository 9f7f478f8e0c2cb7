"""A generated model can be saved again in another layout, with the same weights.

The layouts of `layouts.py` are all of one Llama. These few can be had for any generated model, so
the covering array can pair each of them with each architecture. `resaved_files.py` writes them.
"""

from pathlib import Path
from typing import Any

from vllm_spyre_tests._base.options import SavedAs
from vllm_spyre_tests._models import layouts

_SUBFOLDERS = {"sharded": layouts.ODD_PATH, "bin": "model", "hub": layouts.IN_THE_CACHE}


def root(model: Path, layout: SavedAs) -> Path:
    """Return the folder in the kit's cache that holds all files of the copy."""
    return model.with_name(f"{model.name}-as-{layout}")


def folder(model: Path, layout: SavedAs) -> Path:
    """Return the copy's own folder, which has its `config.json`."""
    return root(model, layout) / _SUBFOLDERS[layout]


def hub_cache(model: Path) -> Path:
    return root(model, "hub") / "hub"


def engine_args(model: Path, layout: SavedAs) -> dict[str, Any]:
    """Return the arguments with which vLLM loads the copy."""
    if layout == "hub":
        return {"model": layouts.HUB_ID, "revision": layouts.PINNED}
    return {"model": str(folder(model, layout))}
