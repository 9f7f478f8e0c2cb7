"""The folder of a LoRA adapter. One from a seed is written with numpy, the same on every stack."""

import functools
import json
import math
import re
import zlib
from pathlib import Path

from filelock import FileLock

from vllm_spyre_tests._data.adapters import SETTINGS_FILE, WEIGHTS_FILE, Adapter
from vllm_spyre_tests._data.base import validate
from vllm_spyre_tests._data.errors import UsageError
from vllm_spyre_tests._data.files import cache_folder
from vllm_spyre_tests._data.options import digest
from vllm_spyre_tests._models import contents, tiny

_PRODUCT = re.compile(r"(model\.layers\.\d+\.(?:self_attn|mlp)\.\w+_proj)\.weight")
_SCALING = 3
"""Alpha over the rank. It is not 1, so that an engine which drops it is caught."""
_GAIN = 0.2
"""The spread of what an adapter adds to a product, for a unit input."""
_RANKS = (16, 32, 64, 128, 256, 320, 512)
"""The values of `max_lora_rank` that vLLM takes, from its default up."""


@functools.cache
def folder_of(adapter: Adapter, model: Path) -> Path:
    if adapter.folder:
        present = validate(Adapter, {"folder": adapter.folder}, "adapter")
        if present.fingerprint != adapter.fingerprint:
            raise UsageError(f"the adapter in {adapter.folder} differs from the one recorded")
        return Path(adapter.folder)
    products = products_of(model)
    name = f"{adapter.seed}-{adapter.rank}-{digest(products)}"
    folder = cache_folder("adapters") / name
    with FileLock(folder.with_name(f".{name}.lock")):
        if not tiny.is_whole(folder, (SETTINGS_FILE, WEIGHTS_FILE)):
            _write(adapter, products, folder)
    return folder


def products_of(model: Path) -> dict[str, tuple[int, ...]]:
    """Those that a seeded adapter changes, each with its numbers of outputs and of inputs."""
    shapes = contents.tensor_shapes(model).items()
    return {match[1]: shape for name, shape in shapes if (match := _PRODUCT.fullmatch(name))}


def rank_to_allow(folders: list[Path]) -> int:
    """The `max_lora_rank` of an engine that takes all of these."""
    ranks = [0]
    for path in (folder / SETTINGS_FILE for folder in folders):
        try:
            settings = json.loads(path.read_bytes())
            ranks += map(int, [settings["r"], *(settings.get("rank_pattern") or {}).values()])
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise UsageError(
                f"{path}: this is no LoRA adapter's configuration: {error!r}"
            ) from None
    return next((rank for rank in _RANKS if rank >= max(ranks)), max(ranks))


def _write(adapter: Adapter, products: dict[str, tuple[int, ...]], folder: Path) -> None:
    import numpy as np
    from safetensors.numpy import save

    rank, weights = adapter.rank, {}
    for name, (outputs, inputs) in products.items():
        random = np.random.RandomState(zlib.crc32(f"{adapter.seed} {name}".encode()))
        down = random.normal(0, 1 / math.sqrt(inputs), (rank, inputs))
        up = random.normal(0, _GAIN / _SCALING / math.sqrt(rank), (outputs, rank))
        weights[f"base_model.model.{name}.lora_A.weight"] = down.astype("<f4")
        weights[f"base_model.model.{name}.lora_B.weight"] = up.astype("<f4")
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": _SCALING * rank,
        "target_modules": sorted({name.rpartition(".")[2] for name in products}),
    }
    folder.mkdir(exist_ok=True)
    (folder / WEIGHTS_FILE).write_bytes(save(weights, metadata={"format": "pt"}))
    (folder / SETTINGS_FILE).write_text(json.dumps(settings, indent=2))
