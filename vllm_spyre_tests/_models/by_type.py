"""`tiny-TYPE` is a small model of any `model_type` that the installed transformers can generate
with.

For example, `--model tiny-gemma2` tests the type `gemma2`. A hyphen may stand for an underscore.
The model needs no network, and has one layer of each kind. Granite 4's type is `tiny-granite4`,
because the zoo already has a `tiny-granitemoehybrid`.

The kit first checks that the model is sensitive enough to show a fault. If it is not, a run that
names it gives the cause and exits with 4.

These models are made for transformers 5. Under version 4 the generated model itself may be at
fault: with vLLM 0.9.2, `tiny-deepseek-v3` does not start, and `tiny-gemma3` is wrong.

Six types are tested by default, each if transformers 5 has it and the backend lists it as
supported. Neither Spyre plugin lists any of them.

- `tiny-granite4` has Mamba 2 layers beside attention, and experts.
- `tiny-qwen3-next` has a gated delta net.
- `tiny-deepseek-v3` has latent attention, YaRN, and experts in groups.
- `tiny-gemma3` has sliding-window and full attention, each with its own `rope_theta`, and images.
- `tiny-gpt-oss` has attention sinks.
- `tiny-qwen3-vl` takes images of any size, with M-RoPE.

For a recurrent model, vLLM raises `block_size` until one block holds a state, so the kit doubles
its default chunk (`max_num_batched_tokens`). Such a model runs both with and without a prefix
cache.
"""

# A model is made from its configuration class. `by_type.toml` has the sizes, the settings that are
# moved off their defaults, and the exceptions. transformers 4 leaves out keys that the vLLM of its
# time reads.

import functools
import hashlib
import importlib.metadata
import importlib.util
import re
import tomllib
from pathlib import Path
from typing import Any

from packaging.version import Version

from vllm_spyre_tests._base.files import cache_folder

PREFIX = "tiny-"
UNUSABLE = "unusable.txt"
"""This file says why a model could not be generated, or why it would not show an engine's faults."""
_HERE = Path(__file__).parent
_SOURCES = ("by_type.toml", "by_type_config.py", "by_type_files.py", "sensitivity.py", "weights.py")
_MAPPINGS = ("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES")


@functools.cache
def rules() -> dict[str, Any]:
    """Return the contents of `by_type.toml`."""
    return tomllib.loads((_HERE / "by_type.toml").read_text("utf-8"))


@functools.cache
def classes() -> dict[str, str]:
    """Return the name of transformers' model class for each `model_type` that can generate.

    The mappings are read from the source text, because importing transformers takes seconds.
    """
    source = _source("transformers", "models/auto/modeling_auto.py")
    tables = (source.partition(f"\n{name} = ")[2].partition("\n)\n")[0] for name in _MAPPINGS)
    return dict(re.findall(r'\("([\w-]+)", "(\w+)"\)', "".join(tables)))


@functools.cache
def in_vllm() -> list[str]:
    """Return the types whose class is in vLLM's model registry."""
    registered = re.findall(r'"(\w+)": \(', _source("vllm", "model_executor/models/registry.py"))
    return [name for name, model_class in classes().items() if model_class in registered]


@functools.cache
def not_in_float16() -> list[str]:
    """Return the types that vLLM refuses in float16 on every platform."""
    source = _source("vllm", "config/model.py") or _source("vllm", "config.py")
    table = source.partition("\n_FLOAT16_NOT_SUPPORTED_MODELS = ")[2].partition("\n}")[0]
    return re.findall(r'"(\w+)":', table)


def suits_vllm() -> bool:
    """Return whether the installed transformers writes configurations that vLLM can rely on.

    transformers 4 leaves out keys that published files have, and that the vLLM of its time reads.
    """
    return Version(importlib.metadata.version("transformers")).major >= 5


def type_of(name: str) -> str | None:
    """Return the `model_type` that a name means, or None. A hyphen may stand for an underscore."""
    if not name.startswith(PREFIX):
        return None
    name = name.replace("_", "-")
    wanted = rules()["aliases"].get(name)
    return next((known for known in classes() if known == wanted or name_of(known) == name), None)


def name_of(model_type: str) -> str:
    return PREFIX + model_type.replace("_", "-")


def takes_images(model_type: str) -> bool:
    return model_type in rules()["images"]


def is_recurrent(model_type: str) -> bool:
    """Return whether this type may have layers that keep a recurrent state instead of a KV cache."""
    return bool(re.search(r"\b(conv|ssm|recurrent)_states?\b", _modeling_source(model_type)))


def has_experts(model_type: str) -> bool:
    return "experts" in _modeling_source(model_type)


def has_llamas_projections(model_type: str) -> bool:
    return "self.q_proj" in _modeling_source(model_type)


def may_mix_kinds_of_attention(model_type: str) -> bool:
    return "sliding_attention" in _modeling_source(model_type)


def has_latent_attention(model_type: str) -> bool:
    return "kv_lora_rank" in _modeling_source(model_type)


def folder(model_type: str) -> Path:
    return cache_folder("models") / f"type-{model_type}-{_version()}"


def why_unusable(model_type: str) -> str | None:
    """Return why the type is unusable. The result is None if it is usable, or not yet generated."""
    path = folder(model_type) / UNUSABLE
    return path.read_text("utf-8") if path.is_file() else None


@functools.cache
def _version() -> str:
    """Return a string that changes with transformers and with the code that generates the models."""
    code = hashlib.sha256(b"".join((_HERE / name).read_bytes() for name in _SOURCES))
    return f"{importlib.metadata.version('transformers')}-{code.hexdigest()[:8]}"


@functools.cache
def _modeling_source(model_type: str) -> str:
    """Return transformers' code for a type. The name may be any text in a user's `config.json`."""
    name = re.sub(r"\W", "_", model_type.removesuffix("_text")[:100])
    return _source("transformers", f"models/{name}/modeling_{name}.py")


def _source(package: str, file: str) -> str:
    spec = importlib.util.find_spec(package)
    path = Path(spec.origin).parent / file if spec and spec.origin else None
    return path.read_text("utf-8") if path and path.is_file() else ""
