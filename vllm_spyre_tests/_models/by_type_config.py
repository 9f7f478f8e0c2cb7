"""From a configuration class to a small configuration, by the rules in `by_type.toml`."""

import contextlib
import copy
from typing import Any

import transformers

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._models import by_type, miniature

Config = dict[str, Any]
_LATENT_KEEPS = ("head_dim", "rotary_dim")
_LEAST_DEPTH = 2


def small(model_type: str) -> Any:
    """Only the changes go to the class, so that it works out anew what follows from them."""
    defaults = transformers.AutoConfig.for_model(model_type).to_dict()
    if images := image_rules(model_type):
        changes = _with_a_tower(defaults, images)
    elif defaults.get("text_config") or defaults.get("vision_config"):
        raise ValueError("the kit has no processor for its images")
    else:
        changes = _of_a_decoder(model_type)
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(changes))


def image_rules(model_type: str) -> Config:
    """Its entry under `images`, laid over the one that it is `like`."""
    own = by_type.rules()["images"].get(model_type, {})
    return image_rules(own["like"]) | own if "like" in own else dict(own)


def _of_a_decoder(model_type: str) -> Config:
    rules = by_type.rules()
    exceptions = rules["exceptions"].get(model_type, {})
    defaults = transformers.AutoConfig.for_model(model_type).to_dict()
    changes = {key: value for key, value in rules["always"].items() if key in defaults}
    changes |= {key: value for key, value in rules["if_set"].items() if defaults.get(key)}
    changes |= {key: rules["always"][key] for key in ("bos_token_id", "eos_token_id")}
    if defaults.get("kv_lora_rank"):
        changes = {k: v for k, v in changes.items() if k not in _LATENT_KEEPS} | rules["latent"]
    if rope := defaults.get("rope_parameters"):
        changes["rope_parameters"] = _with_another_base(rope, rules["if_set"]["rope_theta"])
    elif rope := defaults.get("rope_scaling"):
        changes["rope_scaling"] = rope
    with contextlib.suppress(UsageError):  # one that gives no depth only lists its few layers
        shallow = miniature.shallower(defaults, _LEAST_DEPTH)
        changes |= {key: value for key, value in shallow.items() if value != defaults[key]}
    # Scaled positions are worked out from the context that the class declares.
    if "original_max_position_embeddings" in str(rope):
        changes.pop("max_position_embeddings", None)
    changes |= exceptions
    return {key: value for key, value in changes.items() if value != "default"}


def _with_another_base(rope: Config, base: float) -> Config:
    """Each type of layer may have its own table, and then gets its own base."""
    if "rope_theta" in rope:
        return rope | {"rope_theta": base}
    return {
        name: _with_another_base(own, base / 7**number) if isinstance(own, dict) else own
        for number, (name, own) in enumerate(sorted(rope.items()))
    }


def _with_a_tower(defaults: Config, own: Config) -> Config:
    size = by_type.rules()["always"]["vocab_size"]
    ids = {key: size + own["tokens"].index(token) for key, token in own["ids"].items()}
    text_type, tower = defaults["text_config"]["model_type"], defaults["vision_config"]
    text = _of_a_decoder(text_type) | {"vocab_size": size + len(own["tokens"])}
    if rope := own.get("rope"):
        text["rope_parameters"] = text["rope_parameters"] | rope
    vision = {key: value for key, value in by_type.rules()["tower"].items() if key in tower}
    vision |= {"model_type": tower["model_type"], **own.get("tower", {})}
    parts = {"text_config": text | {"model_type": text_type}, "vision_config": vision}
    return {**parts, **ids, **own.get("config", {})}
