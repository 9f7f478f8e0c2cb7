"""The drafters that the kit makes from a model. Their drafts are often right, and often not.

Each drafts three tokens. The draft model is the model itself with `rope_theta` 1.3 times as large,
so it takes as much memory again. The EAGLE head is made from the layers of `tiny-llama`, and other
models have none. A `speculative_config` of your own is judged only by its tokens.
"""

import json
from pathlib import Path
from typing import Any

from filelock import FileLock

from vllm_spyre_tests._base.files import cache_folder, write_atomically
from vllm_spyre_tests._models import contents, variants

LENGTH = 3
"""Of a draft, and of the longest n-gram that is looked up."""
WITH_A_HEAD = "tiny-llama"
"""The model for which there is an EAGLE head."""
_SLOWER = 1.3
_OF_THE_STATE = 0.002
"""The spread of the weights by which a head reads its model's last hidden state."""
_REVISION = 1


def draft_model(model: Path) -> Path:
    """The model itself, with rotary positions that turn more slowly."""
    config = contents.config(model)
    for table in (config, config.get("rope_parameters") or {}):
        if table.get("rope_theta"):
            table["rope_theta"] *= _SLOWER
    return variants.with_config(model, config)


def eagle_head(model: Path) -> Path:
    """A copy of a Llama's layers, whose input is the next token and a little of the hidden state."""
    from safetensors.numpy import load_file, save_file

    folder = cache_folder("variants") / f"{contents.fingerprint(model)[:16]}-eagle-r{_REVISION}"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "config.json").is_file():
            folder.mkdir(exist_ok=True)
            weights = _of_a_head(load_file(model / "model.safetensors"))
            save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
            write_atomically(folder / "config.json", json.dumps(contents.config(model)))
    return folder


def _of_a_head(llama: dict[str, Any]) -> dict[str, Any]:
    import numpy as np

    head = {name.removeprefix("model."): w for name, w in llama.items() if ".layers." in name}
    # A head's first layer has no norm, so the projections take its place.
    norm = head.pop("layers.0.input_layernorm.weight") / llama["model.embed_tokens.weight"].std()
    for part in "qkv":
        head[f"layers.0.self_attn.{part}_proj.weight"] *= norm
    of_the_state = np.random.RandomState(0).normal(0, _OF_THE_STATE, (len(norm), len(norm)))
    return head | {"fc.weight": np.hstack([np.eye(len(norm)), of_the_state]).astype("<f4")}
