"""This module makes a small configuration for a `model_type`, by the rules in `by_type.toml`."""

import contextlib
import copy
from typing import Any

import transformers

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._models import by_type, miniature

Config = dict[str, Any]
_UNCHANGED_WITH_LATENT_ATTENTION = ("head_dim", "rotary_dim")
_MIN_LAYERS = 2


def small(model_type: str) -> Any:
    """Return a small configuration of this type.

    The class is given only the changed keys, so it works out anew the values that depend on them.
    """
    defaults = transformers.AutoConfig.for_model(model_type).to_dict()
    if images := image_rules(model_type):
        changes = _multimodal_changes(defaults, images)
    elif defaults.get("text_config") or defaults.get("vision_config"):
        raise ValueError("the kit has no processor for its images")
    else:
        changes = _decoder_changes(model_type)
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(changes))


def image_rules(model_type: str) -> Config:
    """Return the type's entry under `images`, with the defaults of the entry that it is `like`."""
    entry = by_type.rules()["images"].get(model_type, {})
    return image_rules(entry["like"]) | entry if "like" in entry else dict(entry)


def _decoder_changes(model_type: str) -> Config:
    rules = by_type.rules()
    exceptions = rules["exceptions"].get(model_type, {})
    defaults = transformers.AutoConfig.for_model(model_type).to_dict()
    changes = {key: value for key, value in rules["always"].items() if key in defaults}
    changes |= {key: value for key, value in rules["if_set"].items() if defaults.get(key)}
    changes |= {key: rules["always"][key] for key in ("bos_token_id", "eos_token_id")}
    if defaults.get("kv_lora_rank"):
        changes = {
            k: v for k, v in changes.items() if k not in _UNCHANGED_WITH_LATENT_ATTENTION
        } | rules["latent"]
    if rope := defaults.get("rope_parameters"):
        changes["rope_parameters"] = _with_rope_theta(rope, rules["if_set"]["rope_theta"])
    elif rope := defaults.get("rope_scaling"):
        changes["rope_scaling"] = rope
    with contextlib.suppress(UsageError):  # a class with no number of layers has few anyway
        shallow = miniature.shallower(defaults, _MIN_LAYERS)
        changes |= {key: value for key, value in shallow.items() if value != defaults[key]}
    # RoPE scaling is worked out from the context length that the class declares.
    if "original_max_position_embeddings" in str(rope):
        changes.pop("max_position_embeddings", None)
    changes |= exceptions  # Their value "default" leaves a key at the class's default.
    return {key: value for key, value in changes.items() if value != "default"}


def _with_rope_theta(rope: Config, base: float) -> Config:
    """Set `rope_theta`. If each type of layer has its own parameters, each type gets a seventh of
    the value before, so that no two are alike.
    """
    if "rope_theta" in rope:
        return rope | {"rope_theta": base}
    return {
        name: _with_rope_theta(own, base / 7**number) if isinstance(own, dict) else own
        for number, (name, own) in enumerate(sorted(rope.items()))
    }


def _multimodal_changes(defaults: Config, images: Config) -> Config:
    """Return the changed keys, given the type's `image_rules`. Image tokens get the last ids."""
    size = by_type.rules()["always"]["vocab_size"]
    ids = {key: size + images["tokens"].index(token) for key, token in images["ids"].items()}
    text_type, tower = defaults["text_config"]["model_type"], defaults["vision_config"]
    text = _decoder_changes(text_type) | {"vocab_size": size + len(images["tokens"])}
    if rope := images.get("rope"):
        text["rope_parameters"] = text["rope_parameters"] | rope
    vision = {key: value for key, value in by_type.rules()["tower"].items() if key in tower}
    vision |= {"model_type": tower["model_type"], **images.get("tower", {})}
    parts = {"text_config": text | {"model_type": text_type}, "vision_config": vision}
    return {**parts, **ids, **images.get("config", {})}
