"""Loads a generative model with transformers, in float32, for engines to be compared with."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from vllm_spyre_tests._models import contents
from vllm_spyre_tests._models.mistral import WEIGHTS as MISTRALS_WEIGHTS
from vllm_spyre_tests._reference import mistral

_WITH_IMAGES = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def load(folder: Path, seq2seq: bool, trust_remote_code: bool) -> Any:
    if any(path.match(MISTRALS_WEIGHTS) for path in contents.weight_files(folder)):
        return mistral.load(folder).eval()
    loader = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if contents.takes_images(folder) and type(config) in _WITH_IMAGES:
        loader = transformers.AutoModelForImageTextToText
    # transformers' default attention silently ignores `attn_logit_softcapping`.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    options = {"attn_implementation": "eager"} if capped else {}
    if contents.quantized_to(contents.config(folder)):
        model = _dequantised(folder, config, loader, options)
    else:
        model = loader.from_pretrained(
            folder, torch_dtype=torch.float32, trust_remote_code=trust_remote_code, **options
        )
    model.eval()
    scaling = getattr(getattr(config, "text_config", None), "logits_scaling", 1)
    if scaling != 1 and _omits_logits_scaling(model):
        model.get_output_embeddings().register_forward_hook(lambda _, __, out: out / scaling)
    return model


def _omits_logits_scaling(model: Any) -> bool:
    """Say whether a multimodal model forgets its Granite's `logits_scaling`, as LLaVA-NeXT may."""
    ids, text_config_type = torch.tensor([[1, 2]]), type(model.config.text_config)
    submodels = (part for part in model.modules() if isinstance(part, transformers.PreTrainedModel))
    *_, innermost = (part for part in submodels if isinstance(part.config, text_config_type))
    with torch.no_grad():
        hidden_states = innermost(input_ids=ids)[0]
        unscaled = model.get_output_embeddings()(hidden_states)
        return bool(torch.allclose(model(input_ids=ids).logits, unscaled, rtol=1e-4, atol=1e-6))


def _dequantised(folder: Path, config: Any, loader: Any, options: dict[str, str]) -> Any:
    """Load an FP8 or int8 model with each weight times its scale. Nothing is rounded as the model runs."""
    stored: dict[str, torch.Tensor] = {}
    for path in contents.weight_files(folder):
        stored |= load_file(path)
    weights = {
        name: tensor.float() * stored.get(f"{name}_scale", torch.ones(())).float()
        for name, tensor in stored.items()
        if not name.endswith(("_scale", "_zero_point"))
    }
    plain = copy.deepcopy(config)
    del plain.quantization_config
    with torch.device("meta"):
        model_class = type(loader.from_config(plain))
    return model_class.from_pretrained(
        None, config=plain, state_dict=weights, torch_dtype=torch.float32, **options
    )
