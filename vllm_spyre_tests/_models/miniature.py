"""A miniature is a copy of a model with fewer and narrower layers, and with generated weights.

Put `tiny:` before a Hub id or a folder to get one, as in `--model
tiny:ibm-granite/granite-3.3-8b-instruct`. Only the configuration, tokenizer and processor are
fetched. The miniature has two layers, or one of each type, and at most two KV heads. Its widths
shrink to match, and it keeps the rest, such as the head size, the RoPE settings and the vocabulary.

Some faults show only at a real model's sizes. `tiny:full-width:` before the name gives a miniature
that has as few layers, and keeps the true width, heads, MLPs and vocabulary.

The kit refuses a model whose configuration gives no depth, width or heads, whose architecture the
installed transformers lacks, that is quantised other than to FP8 or int8, or that would still have
over 2 billion parameters. A miniature does not run the model's own code, and a plugin that
recognises a model by its sizes will not apply that model's tuning to it.
"""

# The hidden size shrinks with the number of heads, and so do the MLPs, the experts and a vision
# tower. A miniature also keeps the query heads per KV head, multipliers, tied weights, sliding
# windows, layer types, the number of experts, the dtype and an FP8 scheme.

import shutil
from pathlib import Path
from typing import Any

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._models import contents, folders

PREFIX, FULL_WIDTH = "tiny:", "tiny:full-width:"

_DEPTHS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "encoder_layers",
    "decoder_layers",
)
_WIDTHS = ("hidden_size", "n_embd", "d_model")
_HEADS = ("num_attention_heads", "n_head", "encoder_attention_heads", "decoder_attention_heads")
_INNER_WIDTHS = (
    "intermediate_size",
    "shared_intermediate_size",
    "shared_expert_intermediate_size",
    "n_inner",
    "encoder_ffn_dim",
    "decoder_ffn_dim",
    "ffn_dim",
)
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_PERIODS = ("sliding_window_pattern", "full_attention_interval", "decoder_sparse_step")
"""Each of these keys says that every Nth layer is of another type."""
_THRESHOLDS = ("first_k_dense_replace", "max_window_layers")
"""Each of these keys says that the layers from the Nth on are of another type."""
_MIN_LAYERS, _KV_HEADS, _MULTI_QUERY_HEADS, _EXPERT_WIDTH = 2, 2, 4, 64

Config = dict[str, Any]


def original_of(name: str) -> str:
    return name.removeprefix(FULL_WIDTH if name.startswith(FULL_WIDTH) else PREFIX)


def files_of(original: Path) -> list[Path]:
    """Return the original's files that a miniature is made from."""
    paths = [*contents.defining_files(original), *contents.processor_files(original)]
    return [path for path in paths if path.suffix not in (".safetensors", ".bin", ".py")]


def write(original: Path, config: Config, folder: Path) -> None:
    """Write all files of a copy with this configuration, but for its weights."""
    for path in files_of(original):
        copy = folder / path.relative_to(original)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    if any(folder.glob("[0-9]_Dense")):
        raise UsageError("it has a dense layer after its pooling")
    for path in folder.glob("[0-9]_Pooling/config.json"):
        width = {"word_embedding_dimension": config[_keys(config, _WIDTHS, "width")[0]]}
        folders.update_json(path, width)
    folders.write_json(folder / "config.json", config)


def shrunk(config: Config, full_width: bool = False) -> Config:
    """Return the miniature's configuration, or raise `UsageError` with the reason there is none."""
    if config.get("quantization_config") and not contents.quantized_to(config):
        raise UsageError("it is quantised, and not in compressed-tensors' FP8 or int8")
    narrower = (lambda part: part) if full_width else _narrower
    config = {key: value for key, value in config.items() if key != "auto_map"}
    if "text_config" not in config:
        return narrower(shallower(config, _MIN_LAYERS))
    config["text_config"] = narrower(shallower(config["text_config"], _MIN_LAYERS))
    if "vision_config" in config:
        # Count the layers that give image features from the end, so that the shrunk tower has them.
        feature_layers = config.get("vision_feature_layer")
        if isinstance(feature_layers, list):
            config["vision_feature_layer"] = feature_layers = list(range(-len(feature_layers), 0))
        elif isinstance(feature_layers, int):
            config["vision_feature_layer"] = (
                max(feature_layers, -_MIN_LAYERS) if feature_layers < 0 else -1
            )
        depth = max(_MIN_LAYERS, len(feature_layers) if isinstance(feature_layers, list) else 0)
        config["vision_config"] = narrower(shallower(config["vision_config"], depth))
    return config


def _keys(config: Config, names: tuple[str, ...], what: str = "") -> list[str]:
    """Return those of `names` that hold a positive integer in the configuration.

    If `what` is given, there must be at least one, and the error uses `what` to say what is missing.
    """
    keys = [name for name in names if type(config.get(name)) is int and config[name] > 0]
    if what and not keys:
        raise UsageError(f"its config.json gives no {what}, which is one of {', '.join(names)}")
    return keys


def shallower(config: Config, least: int) -> Config:
    """Return the configuration with the first layer of each type, and at least `least` layers."""
    keys = _keys(config, _DEPTHS, "number of layers")
    depth = config[keys[0]]
    per_layer = {
        key: value
        for key, value in config.items()
        if isinstance(value, list) and len(value) == depth and "layer" in key
    }
    types = [[values[layer] for values in per_layer.values()] for layer in range(depth)]
    if not per_layer:
        least = max([least, *(config[key] for key in _keys(config, _PERIODS))])
    firsts = [layer for layer in range(depth) if types[layer] not in types[:layer]]
    others = [layer for layer in range(depth) if layer not in firsts]
    kept = sorted(firsts + others[: max(0, least - len(firsts))])
    return (
        config
        | dict.fromkeys(keys, len(kept))
        | {key: [values[layer] for layer in kept] for key, values in per_layer.items()}
        | {key: 1 if config[key] < depth else len(kept) for key in _keys(config, _THRESHOLDS)}
    )


def _narrower(config: Config) -> Config:
    """Return the configuration with fewer heads, and a hidden size to match.

    The head size and the query heads per KV head stay. Two KV heads remain, so that the model can
    run with tensor parallelism.
    """
    widths, counts = _keys(config, _WIDTHS, "width"), _keys(config, _HEADS, "number of heads")
    width, heads = config[widths[0]], config[counts[0]]
    groups = 1 if config.get("multi_query") else config.get("num_key_value_heads") or heads
    if type(groups) is not int or heads % groups:
        raise UsageError(f"its {heads} heads do not form {groups} groups")
    new_groups = min(groups, _KV_HEADS)
    new_heads = heads // groups * new_groups if groups > 1 else min(heads, _MULTI_QUERY_HEADS)
    new_width = width * new_heads // heads
    sizes = dict.fromkeys(widths, new_width) | dict.fromkeys(counts, new_heads)
    sizes |= dict.fromkeys(_keys(config, ("num_key_value_heads",)), new_groups)
    sizes |= {key: min(config[key], 2 * new_width) for key in _keys(config, _INNER_WIDTHS)}
    if _keys(config, _EXPERT_COUNTS):
        # An expert's width is `moe_intermediate_size` if the configuration has both keys.
        (*_, of_an_expert) = _keys(config, ("intermediate_size", "moe_intermediate_size"), "width")
        sizes[of_an_expert] = min(config[of_an_expert], _EXPERT_WIDTH)
    for key in _keys(config, ("mamba_n_heads", "word_embed_proj_dim")):  # tied to the width
        sizes[key] = max(1, config[key] * new_width // width)
    return config | sizes


def has_experts(config: dict[str, Any]) -> bool:
    return any(config.get("text_config", config).get(key) for key in _EXPERT_COUNTS)
