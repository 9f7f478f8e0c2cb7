"""This module writes the copies of `resaved.py`. It runs in the child process of `generator.py`."""

import functools
import shutil
from pathlib import Path
from typing import cast

import torch
from safetensors.torch import load_file

from vllm_spyre_tests._base.options import SavedAs
from vllm_spyre_tests._models import folders, layout_files, resaved, weights


def generate(argument: str) -> None:
    """Write one copy. The argument is the layout's name, a colon, and the model's folder."""
    name, _, path = argument.partition(":")
    model, layout = Path(path), cast(SavedAs, name)
    folders.ensure(resaved.root(model, layout), functools.partial(_write, model, layout))


def _write(model: Path, layout: SavedAs, root: Path) -> None:
    folder = root / resaved.folder(model, layout).relative_to(resaved.root(model, layout))
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {n: t for path in model.glob("*.safetensors") for n, t in load_file(path).items()}
    if layout == "sharded":
        layout_files.save_in_shards(tensors, folder)
    elif layout == "bin":
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        weights.save(tensors, folder / weights.FILE)
        # torch cannot negate FP8, but such weights have scales.
        negated = {name: -t if t.element_size() > 1 else t for name, t in tensors.items()}
        layout_files.add_later_commit(negated, folder)
