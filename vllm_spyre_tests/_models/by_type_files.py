"""This module writes a `tiny-TYPE`, a small generated model of one `model_type`.

It also checks that an engine's bugs would change that model's logprobs. `generator.py` calls it.
"""

import functools
import json
import math
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from vllm_spyre_tests._models import (
    by_type,
    by_type_config,
    folders,
    sensitivity,
    tokenizer_files,
    weights,
    zoo_weights,
)
from vllm_spyre_tests._models.weights import Normal, Uniform

_MAX_PARAMETERS = 60_000_000
_GAIN = 1.3
"""A linear layer's output has this standard deviation when its input has one of 1."""
_FIRST_HIDDEN_STATE_STD, _LOGITS_STD = 0.3, 2.0
"""`calibrate` aims at these standard deviations."""
_TIME_STEP_BIAS = re.compile(r"dt_bias$|dt_proj\.bias$")


def generate(model_type: str) -> None:
    """Write the model's folder. If the type is unusable, the folder holds only the reason."""
    torch.set_num_threads(1)
    folders.ensure(by_type.folder(model_type), functools.partial(_write_or_explain, model_type))


def _write_or_explain(model_type: str, folder: Path) -> None:
    try:
        _write(model_type, folder)
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise  # a full disk says nothing about the model, so the cache must not remember it
        shutil.rmtree(folder)
        folder.mkdir()
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        (folder / by_type.UNUSABLE).write_text(" ".join(cause.split())[:300], "utf-8")


def _write(model_type: str, folder: Path) -> None:
    """Write the model, then load it from its files and raise `ValueError` if it has a flaw."""
    if cause := by_type.rules()["unusable"].get(model_type):
        raise ValueError(cause)
    config = by_type_config.small(model_type)
    model_class = getattr(transformers, by_type.classes()[model_type])
    zoo_weights.refuse_too_large(model_class, config, _MAX_PARAMETERS)
    with torch.no_grad():
        draw_weights(model := model_class(config).eval())
        calibrate(model)
    save(model, json.loads(config.to_json_string(use_diff=False)), folder)
    _write_processor(image_rules := by_type_config.image_rules(model_type), folder)
    loaded = model_class.from_pretrained(folder, torch_dtype=torch.float32).eval()
    image_inputs = functools.partial(inputs_with_an_image, folder) if image_rules else None
    if flaw := next(sensitivity.flaws(loaded, image_inputs), ""):
        raise ValueError(flaw)


def save(model: Any, settings: dict[str, Any], folder: Path) -> None:
    """Write the model's `config.json`, and its tensors under the names that publishers use."""
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    tensors = zoo_weights.with_published_names(load_file(folder / weights.FILE), settings)
    weights.save({name: tensor.clone() for name, tensor in tensors.items()}, folder / weights.FILE)


def draw_weights(model: Any) -> None:
    """Replace the model's weights. A tied tensor is drawn once, under the first of its names."""
    state, description, seen = model.state_dict(), {}, set()
    for name, tensor in state.items():
        if tensor.is_floating_point() and tensor.data_ptr() not in seen:
            seen.add(tensor.data_ptr())
            owner = model.get_submodule(name.rpartition(".")[0])
            description[name] = _describe(name, owner, tensor)
    for name, values in weights.draw_by_name(description):
        state[name].copy_(torch.from_numpy(values))


def _describe(name: str, owner: Any, initial: torch.Tensor) -> Normal | Uniform:
    """Choose a tensor's distribution from its module, and from how transformers initialized it."""
    shape = tuple(initial.shape)
    # These two rules make a recurrent layer's state last for dozens of tokens.
    if name.endswith("A_log"):
        return Uniform(shape, low=0.05, high=0.5, stored_as_log=True, skip=initial.numel())
    if _TIME_STEP_BIAS.search(name):
        return Normal(shape, mean=-2)
    is_a_vector = sum(size > 1 for size in shape) < 2 and not isinstance(owner, torch.nn.Linear)
    if is_a_vector or name.endswith("bias"):
        starts_as_ones = bool((initial == 1).all())  # as a norm's weight does
        return Normal(shape, mean=float(starts_as_ones))
    if isinstance(owner, torch.nn.Embedding):
        return Normal(shape)
    fan_in = math.prod(shape[1:])
    if isinstance(owner, transformers.pytorch_utils.Conv1D):
        fan_in = shape[0]
    elif len(shape) == 3 and not isinstance(owner, torch.nn.Conv1d):
        # The experts' weights are stacked as (experts, in, out) or as (experts, out, in).
        fan_in = min(shape[1:])
    return Normal(shape, std=_GAIN / math.sqrt(fan_in))


def calibrate(model: Any) -> None:
    """Run the model, and rescale its embedding and logits, which some architectures multiply."""
    run = functools.partial(model, input_ids=sensitivity.tokens(), use_cache=False)
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    if states := run(output_hidden_states=True).hidden_states:
        embedding *= min(_power_of_two(_FIRST_HIDDEN_STATE_STD / states[0].std()), 1)

    norms_called: list[Any] = []
    hooks = [
        module.register_forward_hook(lambda norm, *_: norms_called.append(norm))
        for module in model.modules()
        if (weight := getattr(module, "weight", None)) is not None and weight.dim() == 1
    ]
    factor = _power_of_two(_LOGITS_STD / run().logits.std(-1).mean())
    for hook in hooks:
        hook.remove()
    if head is not embedding:
        head *= factor
    else:  # scaling a tied head would scale the embedding too
        final_norm = norms_called[-1].weight
        offset = 1 - round(float(final_norm.mean()))  # Gemma's norms add 1 to their weights
        final_norm.copy_((final_norm + offset) * factor - offset)


def _power_of_two(measured: Any) -> float:
    """Round a factor to a power of two, so that CPUs which round differently write the same bytes."""
    if not 0 < measured < math.inf:
        raise ValueError("its logits are not finite, or are all the same")
    return 2.0 ** round(math.log2(measured))


def _write_processor(image_rules: dict[str, Any], folder: Path) -> None:
    tokenizer_files.write_byte_level(folder, tuple(image_rules.get("tokens", ())))
    if image_rules:
        tokenizer_files.write_template_with_images(folder, image_rules["placeholder"])
        for file, content in image_rules["files"].items():
            folders.update_json(folder / file, content)


def inputs_with_an_image(folder: Path, seed: int) -> dict[str, Any]:
    processor = transformers.AutoProcessor.from_pretrained(folder)
    content = [{"type": "image"}, {"type": "text", "text": "What is it?"}]
    text = processor.apply_chat_template([{"role": "user", "content": content}])
    pixels = np.random.RandomState(seed).randint(256, size=(48, 64, 3), dtype=np.uint8)
    return dict(processor(text=text, images=[Image.fromarray(pixels)], return_tensors="pt"))
