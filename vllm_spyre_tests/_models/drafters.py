"""The kit makes drafters for speculative decoding from the target model, so some drafts are
accepted and others are rejected.

Each drafter proposes three tokens. The draft model is the target model with a `rope_theta` 1.3
times as large. It is a second copy, so the weights take twice the memory. Only `tiny-llama` has an
EAGLE head. With a `speculative_config` of your own, only the output is checked, and the drafts are
not.
"""

import functools
import json
from pathlib import Path

from vllm_spyre_tests._models import contents, folders, variants, weights

LENGTH = 3
"""This is `num_speculative_tokens`, and also `prompt_lookup_max` for the n-gram method."""
_ROPE_THETA_FACTOR = 1.3
_HIDDEN_STATE_STD = 0.002
"""The weights through which a head reads the target's hidden state have this standard deviation."""


def draft_model(model: Path) -> Path:
    """Return a folder with the same weights as `model`, and a larger `rope_theta`."""
    config = contents.config(model)
    for table in (config, config.get("rope_parameters") or {}):
        if table.get("rope_theta"):
            table["rope_theta"] *= _ROPE_THETA_FACTOR
    return variants.with_config(model, config)


def eagle_head(model: Path) -> Path:
    """Return the folder of an EAGLE head for a Llama.

    The head is a copy of the model's layers. Its input is the next token's embedding, plus a little
    of the model's hidden state.
    """
    return folders.ensure(variants.folder(model, "eagle-r1"), functools.partial(_write_head, model))


def _write_head(model: Path, folder: Path) -> None:
    import numpy as np
    from safetensors.numpy import load_file

    llama = load_file(model / weights.FILE)
    head = {name.removeprefix("model."): w for name, w in llama.items() if ".layers." in name}
    # A head's first layer has no input norm, so that norm is folded into the projections.
    # The embeddings' standard deviation stands in for each token's root mean square.
    norm = head.pop("layers.0.input_layernorm.weight") / llama["model.embed_tokens.weight"].std()
    for part in "qkv":
        head[f"layers.0.self_attn.{part}_proj.weight"] *= norm
    size = len(norm)
    drawn = weights.draw({"fc": weights.Normal((size, size), std=_HIDDEN_STATE_STD)}, seed=0)
    head["fc.weight"] = np.hstack([np.eye(size, dtype="<f4"), drawn["fc"]])
    weights.save(head, folder / weights.FILE)
    (folder / "config.json").write_text(json.dumps(contents.config(model)))
