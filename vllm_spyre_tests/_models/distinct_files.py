"""This module writes the models of `distinct.py`. It runs in the child process of `generator.py`."""

import copy
import functools
import inspect
import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.activations import ACT2FN

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._models import (
    by_type,
    by_type_files,
    contents,
    distinct,
    folders,
    miniature,
    sensitivity,
    zoo_weights,
)

Config = dict[str, Any]
_TEXT, _TOWER = "text_config", "vision_config"
_NOT_TRIED = ("tie_word_embeddings", "is_decoder", "use_cache", "initializer_range")
"""The first two say what kind of model it is, and the others do not touch its forward pass."""
_FACTOR, _ROUND_MLP, _VOCABULARY = 1.5, 256, 256


def generate(argument: str) -> None:
    """Write one model. The argument is its name, with the original's folder as the original."""
    wanted = distinct.Copy.named(argument)
    assert wanted
    torch.set_num_threads(1)
    folders.ensure(wanted.folder(Path(wanted.original)), functools.partial(_write, wanted))


def _write(wanted: distinct.Copy, folder: Path) -> None:
    original, seed = Path(wanted.original), wanted.seed
    saved = json.loads(json.dumps(contents.config(original)), object_hook=_with_infinities)
    config = {k: v for k, v in saved.items() if k not in ("auto_map", "dtype")}
    if config.get("quantization_config"):
        raise UsageError("it is quantised")
    chance, is_decoder = random.Random(seed), contents.kind(original) == "decoder"
    sets = distinct.rules()["sizes"]
    sizes = dict(chance.choice(sets) if seed else sets[0])
    if "head_dim" in wanted.spared:
        sizes["head_size"] = sizes["width"] // sizes["heads"]
    if "intermediate_size" in wanted.spared:
        sizes["mlp"] = _ROUND_MLP
    if "shared_intermediate_size" in wanted.spared:
        sizes["shared_mlp"] = sizes["mlp"]
    config = _resized(config, sizes) | {"torch_dtype": "float32"}
    miniature.write(original, config, folder)
    trial = _Trial(folder, is_decoder)
    if trial.output(config, or_none=True) is None:  # Only a part of the model reads `head_dim`.
        config.get(_TEXT, config).pop("head_dim", None)
    output, effects = trial.output(config), dict[str, float]()
    for part, name, value in list(_changes(config, is_decoder)):
        field = ".".join(filter(None, [part, name]))
        if (seed and chance.random() < 0.5) or field in wanted.spared:
            continue
        changed = with_value(config, part, name, value)
        moved = trial.output(changed, or_none=True)
        if (
            moved is not None
            and (effect := trial.distance(moved, output)) >= sensitivity.MIN_EFFECT
        ):
            config, output, effects[field] = changed, moved, effect
    by_type_files.save(trial.model(config, calibrated=is_decoder), config, folder)
    folders.write_json(folder / "config.json", config)
    folders.write_json(folder / distinct.EFFECTS, {k: round(v, 2) for k, v in effects.items()})


def _with_infinities(table: Config) -> Config | float:
    """transformers 5 saves an infinite value as a table."""
    return float(table["__float__"]) if "__float__" in table else table


def with_value(config: Config, part: str, name: str, value: Any) -> Config:
    return config | ({part: config[part] | {name: value}} if part else {name: value})


def _resized(config: Config, sizes: dict[str, int]) -> Config:
    """Give the model each size that it has. Some read `head_dim` although their class lacks it."""
    if _TEXT in config:
        tower = _resized(config[_TOWER], distinct.rules()["tower"] | {"out": sizes["width"]})
        return config | {_TEXT: _resized(config[_TEXT], sizes), _TOWER: tower}
    # A field that the class only works out, as GPTBigCode does its KV heads, cannot be set.
    settable = inspect.signature(transformers.CONFIG_MAPPING[config["model_type"]]).parameters
    has = {name: value for name, value in _defaults(config).items() if name in settable} | config
    changes: Config = {
        name: size
        for meaning, size in sizes.items()
        for name in distinct.rules()["names"][meaning]
        if has.get(name) or (name in has and meaning == "mlp")
    }
    if "kv_heads" in sizes and "num_key_value_heads" in changes and not has.get("kv_lora_rank"):
        changes["head_dim"] = sizes["head_size"]
    elif has.get("kv_lora_rank"):  # Latent attention has sizes of its own, and no groups.
        changes["num_key_value_heads"] = sizes["heads"]
        changes.pop("head_dim", None)
    if sections := (rope := config.get("rope_parameters") or {}).get("mrope_section"):
        first = sizes["head_size"] // 2 - sum(sections[1:])  # The sections fill half a head.
        changes["rope_parameters"] = rope | {"mrope_section": [first, *sections[1:]]}
    depth = next(has[name] for name in distinct.rules()["names"]["layers"] if name in has)
    for name, values in config.items():
        if isinstance(values, list) and len(values) == depth and "layer" in name:
            changes[name] = list(itertools.islice(itertools.cycle(values), sizes["layers"]))
    return config | changes


def _defaults(config: Config) -> Config:
    return dict(transformers.AutoConfig.for_model(config["model_type"]).to_dict())


def _changes(config: Config, is_decoder: bool) -> Iterator[tuple[str, str, Any]]:
    """Yield a part of the configuration, one of its fields that is at its default, and a value."""
    rules, of_every_class = distinct.rules(), transformers.PretrainedConfig().to_dict()
    for part in ("", *(part for part in (_TEXT, _TOWER) if part in config)):
        given = config[part] if part else config
        for name, default in sorted(_defaults(given).items()):
            is_left = name in rules["left_alone"] and is_decoder and part != _TOWER
            is_left |= name in by_type.rules()["latent"] and "kv_lora_rank" in given
            is_general = name in of_every_class or name in _NOT_TRIED
            if is_left or is_general or given.get(name, default) != default:
                continue
            if isinstance(default, bool):
                yield part, name, not default
            elif isinstance(default, float) and default and "dropout" not in name:
                yield part, name, rules["values"].get(name, default * _FACTOR)
            elif isinstance(default, str) and default in ACT2FN:
                yield (
                    part,
                    name,
                    rules["activations"].get(default, rules["activations"]["otherwise"]),
                )


class _Trial:
    """Runs the model under a configuration. A tensor's values follow from its name and shape."""

    def __init__(self, folder: Path, is_decoder: bool) -> None:
        self._is_decoder = is_decoder
        self._inputs = {"input_ids": sensitivity.tokens()}
        if contents.takes_images(folder):
            self._inputs = by_type_files.inputs_with_an_image(folder, seed=0)

    def model(self, config: Config, calibrated: bool = False) -> Any:
        model_class = getattr(transformers, "".join(config["architectures"]))
        settings = transformers.AutoConfig.for_model(**copy.deepcopy(config))
        zoo_weights.refuse_too_large(model_class, settings, zoo_weights.MAX_PARAMETERS)
        with torch.no_grad():
            by_type_files.draw_weights(model := model_class(settings).eval())
            if calibrated:
                by_type_files.calibrate(model)
        return model

    def output(self, config: Config, or_none: bool = False) -> Any:
        """With `or_none`, return None if transformers cannot run such a model."""
        if "pixel_values" not in self._inputs:  # Most of a large vocabulary would only cost time.
            ids = [value for name, value in config.items() if name.endswith("token_id")]
            size = max([_VOCABULARY, *(value + 1 for value in ids if isinstance(value, int))])
            config = config | {"vocab_size": min(config.get("vocab_size", size), size)}
        try:
            with torch.no_grad():
                model = self.model(config)
                output = (model if self._is_decoder else model.base_model)(**self._inputs)[0][0]
        except Exception:
            if or_none:
                return None
            raise
        return output.log_softmax(-1) if self._is_decoder else output

    def distance(self, output: Any, other: Any) -> float:
        return float((output - other).abs().max())
