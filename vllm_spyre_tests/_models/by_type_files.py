"""A process that makes a small model of each type that it is given, and proves it sharp."""

import functools
import json
import math
import re
import shutil
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from vllm_spyre_tests._models import by_type, by_type_config, seeded_weights, sharpness, tiny, zoo

_MOST_PARAMETERS = 60_000_000
_SMALL, _GAIN, _EMBEDDING, _LOGITS = 0.14, 1.3, 0.3, 2.0
"""The spread of biases, of a layer's output for a unit input, of the first input, and of logits."""
_STEP = re.compile(r"dt_bias$|dt_proj\.bias$")


def _drawn(name: str, owner: Any, first: torch.Tensor) -> Any:
    """`first` is what transformers gave it. A state is set to last for dozens of tokens."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    values, shape = np.asarray(random.standard_normal(first.shape)), first.shape
    if name.endswith("A_log"):
        return np.log(random.uniform(0.05, 0.5, shape))
    if _STEP.search(name):
        return _SMALL * values - 2
    is_a_row = sum(size > 1 for size in shape) < 2 and not isinstance(owner, torch.nn.Linear)
    if is_a_row or name.endswith("bias"):
        return _SMALL * values + float(bool((first == 1).all()))
    if isinstance(owner, torch.nn.Embedding):
        return _SMALL * values
    inputs = math.prod(shape[1:])
    if isinstance(owner, transformers.pytorch_utils.Conv1D):
        inputs = shape[0]
    elif len(shape) == 3 and not isinstance(owner, torch.nn.Conv1d):  # experts, either way round
        inputs = min(shape[1:])
    return values * (_GAIN / math.sqrt(inputs))


def _fill(model: Any) -> None:
    """The model's own multipliers are offset by measuring what they do."""
    seen = set()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.data_ptr() not in seen:
            seen.add(tensor.data_ptr())
            owner = model.get_submodule(name.rpartition(".")[0])
            tensor.copy_(torch.as_tensor(_drawn(name, owner, tensor)))
    run = functools.partial(model, input_ids=sharpness.tokens(), use_cache=False)
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    if states := run(output_hidden_states=True).hidden_states:
        table *= min(_power_of_two(_EMBEDDING / states[0].std()), 1)

    called: list[Any] = []
    norms = (part for part in model.modules() if getattr(part, "weight", table) is not None)
    hooks = [
        part.register_forward_hook(lambda own, *_: called.append(own))
        for part in norms
        if getattr(part, "weight", table).dim() == 1
    ]
    factor = _power_of_two(_LOGITS / run().logits.std(-1).mean())
    for hook in hooks:
        hook.remove()
    if head is not table:
        head *= factor
    else:
        weight = called[-1].weight
        implied = 1 - round(float(weight.mean()))  # Gemma's norms add 1 to their weights
        weight.copy_((weight + implied) * factor - implied)


def _power_of_two(measured: Any) -> float:
    """So that processors which round otherwise still write the same bytes."""
    if not 0 < measured < math.inf:
        raise ValueError("its logits are not finite, or are all the same")
    return 2.0 ** round(math.log2(measured))


def _write_processor(own: dict[str, Any], folder: Path) -> None:
    tiny.write_tokenizer(folder, tuple(own.get("tokens", ())))
    if not own:
        return
    zoo.write_template(folder, own["mark"])
    for file, content in own["files"].items():
        earlier = json.loads((folder / file).read_bytes()) if (folder / file).exists() else {}
        (folder / file).write_text(json.dumps(earlier | content, indent=2))


def _shown(folder: Path, seed: int) -> dict[str, Any]:
    processor = transformers.AutoProcessor.from_pretrained(folder)
    content = [{"type": "image"}, {"type": "text", "text": "What is it?"}]
    text = processor.apply_chat_template([{"role": "user", "content": content}])
    pixels = np.random.RandomState(seed).randint(256, size=(48, 64, 3), dtype=np.uint8)
    return dict(processor(text=text, images=[Image.fromarray(pixels)], return_tensors="pt"))


def _write(model_type: str, folder: Path) -> None:
    """What is proven is the model as it loads from its files."""
    if cause := by_type.rules()["unusable"].get(model_type):
        raise ValueError(cause)
    config = by_type_config.small(model_type)
    model_class = getattr(transformers, by_type.classes()[model_type])
    with torch.device("meta"):
        if (count := model_class(config).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"shrunk, it still has {count:,} parameters")
    with torch.no_grad():
        _fill(model := model_class(config).eval())
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    tensors = load_file(weights := folder / "model.safetensors")
    named = seeded_weights.as_published(tensors, json.loads(config.to_json_string(use_diff=False)))
    save_file({name: t.clone() for name, t in named.items()}, weights, metadata={"format": "pt"})
    _write_processor(own := by_type_config.description(model_type), folder)
    loaded = model_class.from_pretrained(folder, torch_dtype=torch.float32).eval()
    if flaw := next(
        sharpness.flaws(loaded, functools.partial(_shown, folder) if own else None), ""
    ):
        raise ValueError(flaw)


def _make(model_type: str) -> None:
    """A disk that is full says nothing of the model, so that ends the process."""
    folder = by_type.folder(model_type)
    draft = Path(tempfile.mkdtemp(dir=folder.parent, prefix=".draft-"))
    try:
        _write(model_type, draft)
    except Exception as error:
        shutil.rmtree(draft)
        if isinstance(error, OSError) and error.errno:
            raise
        draft.mkdir()
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        (draft / by_type.UNUSABLE).write_text(" ".join(cause.split())[:300], "utf-8")
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for _type in sys.argv[1:]:
        _make(_type)
    print("{}")
