"""The zoo is a set of small built-in models of many architectures.

They need no network, and a name gives the same bytes in every installation. No setting is left at a
library's default, so a plugin that drops one is caught. They get the tests that depend on the
model's own code, and the [covering array](tests.md#combinations) pairs each with the other modes
and features.

- `tiny-qwen3` has QK norms, and a `head_dim` larger than its `hidden_size` implies.
- `tiny-granitemoehybrid` has Granite 4's layout, with attention in every layer and no experts.
- `tiny-gpt-bigcode` has learned positions and multi-query attention.
- `tiny-mistral` has a sliding window of 48.
- `tiny-qwen3-head128` and `tiny-gemma3-head256` have the head sizes of the real models, and the
  second mixes full attention with a window of 150. `tiny-roberta-scoring` is a reranker. Only
  spyre-inference runs these three by default.
- `tiny-mixtral` routes each token to three of four experts.
- `tiny-llama3` has Llama 3's RoPE scaling.
- `tiny-llama2` has a SentencePiece vocabulary with byte fallback.
- `tiny-llava-next` is Granite with SigLIP, and `tiny-mistral3` is Mistral with Pixtral.
- The `tiny-narrow*` models declare the context lengths of real models. They are used only for bare
  starts, in which the kit gives the engine no sizes, such as `max_model_len`.
- `tiny-fp8` is Granite in FP8, and `tiny-int8` is Granite with int8 weights and activations.

## Quantised models

A compressed-tensors checkpoint needs no configuration if it has FP8 weights that are scaled by
channel or by tensor, or int8 weights with activations that are scaled by token. The engine is
compared with Hugging Face on the same weights, dequantised. Eight bits round coarsely, so the limit
on one token is wide, and most faults show only [over many tokens](checks.md#directions). Any other
scheme needs [a `reference` and a `tolerance`](configuration.md#change-the-tolerance).
"""

# `zoo.toml` describes the models. To measure how far logprobs may differ in FP8, the reference
# rounds each linear layer's input, and what enters the KV cache, to 3 fraction bits.

import tomllib
from pathlib import Path
from typing import Any

from vllm_spyre_tests._models import folders, tokenizer_files

_DESCRIPTION = tomllib.loads(Path(__file__).with_name("zoo.toml").read_text("utf-8"))
NAMES = tuple(_DESCRIPTION["models"])
QUANTIZED = tuple(name for name in NAMES if "quantization_config" in _DESCRIPTION["models"][name])


def write(name: str, folder: Path) -> None:
    """Write all files of the model but its weights, which `zoo_weights.py` adds."""
    config: dict[str, Any] = {"torch_dtype": "float32", **_DESCRIPTION["models"][name]}
    files, tokens = dict(config.pop("files", {})), tuple(config.pop("tokens", ()))
    if config.pop("byte_fallback", False):
        tokenizer_files.write_sentencepiece(folder)
    else:
        tokenizer_files.write_byte_level(folder, tokens, pairs=config.get("encoder", False))
    if "text_config" in config:
        config["text_config"] = _DESCRIPTION["decoder"] | config["text_config"]
        tokenizer_files.write_template_with_images(folder, placeholder=tokens[0])
    elif config.pop("encoder", False):
        config = _DESCRIPTION["encoder"] | config
    elif not config.pop("standalone", False):  # a standalone model takes no shared defaults
        config = _DESCRIPTION["decoder"] | config
    for group in config.get("quantization_config", {}).get("config_groups", {}).values():
        # The Spyre plugins' model code (IBM's FMS) needs the key, and TOML has no null.
        group["output_activations"] = None
    for file, content in (files | {"config.json": config}).items():
        folders.write_json(folder / file, content)
