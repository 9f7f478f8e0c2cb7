"""These functions read facts about a model from the files in its folder, without loading it."""

import contextlib
import hashlib
import json
import math
import os
import re
from pathlib import Path
from typing import Any

from vllm_spyre_tests._base.cache import shared_cache
from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.terms import Kind, Precision
from vllm_spyre_tests._models import mistral

CONFIGS = ("config.json", mistral.PARAMS)
_TOKENIZERS = ("tokenizer.json", "*.model", "vocab.*", "*.tiktoken")
_NUMBERED_SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})(\.\w+)")
_REPO_AND_MODULE = re.compile(r'"(\w[\w.-]*(?:/[\w.-]+)?)--(\w+)\.\w+"')
"""An `auto_map` names a class in another repository as "repo--module.Class"."""
_FINGERPRINTED = (
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "vocab.*",
    "merges.txt",
    "*.model",
    "modules.json",
    "*sentence*.json",
    "[0-9]_*/*.json",
    "[0-9]_*/*.safetensors",
    "[0-9]_*/*.bin",
    "*.tiktoken",
    "tokenization*.py",
    "modeling*.py",
    "configuration*.py",
)


def config_file(folder: Path) -> Path:
    """Return the path of `config.json`, or of Mistral's `params.json` if there is only that."""
    paths = [folder / name for name in CONFIGS]
    return next((path for path in paths if os.path.lexists(path)), paths[0])


def config(folder: Path) -> dict[str, Any]:
    """Return the model's configuration, with the keys that `config.json` uses."""
    path = config_file(folder)
    try:
        settings = dict(json.loads(path.read_bytes()))
        return mistral.config(settings) if path.name == mistral.PARAMS else settings
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{path} cannot be read: {error}") from None


def mistrals_tokenizer(folder: Path) -> Path | None:
    """Return the tokenizer file in Mistral's format, if the model has no other tokenizer."""
    others = (path for pattern in _TOKENIZERS for path in folder.glob(pattern))
    return None if any(others) else mistral.tokenizer_file(folder)


def kind(folder: Path) -> Kind:
    settings = config(folder)
    architecture = "".join(settings.get("architectures") or ())
    if "ForSequenceClassification" in architecture:
        return "scoring"
    if (folder / "modules.json").exists():
        return "embedding"
    if settings.get("is_encoder_decoder"):
        return "encoder_decoder"
    generates = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    return "decoder" if not architecture or architecture.endswith(generates) else "embedding"


def is_quantized(folder: Path) -> bool:
    return bool(config(folder).get("quantization_config"))


def quantized_to(settings: dict[str, Any]) -> Precision | None:
    """Return "float8" or "int8" for a scheme of compressed-tensors that the reference can follow.

    Weights are scaled by tensor or by channel. In int8, so are the activations of each token.
    """
    quantization = settings.get("quantization_config") or {}
    groups = (quantization.get("config_groups") or {}).values()
    formats = set(map(_format_of, groups))
    is_known = quantization.get("quant_method") == "compressed-tensors" and len(formats) == 1
    return formats.pop() if is_known else None


def _format_of(group: dict[str, Any]) -> Precision | None:
    weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
    if weights.get("num_bits") != 8 or weights.get("strategy") not in ("channel", "tensor"):
        return None
    if weights.get("type") == "float":
        return "float8"
    by_token = (inputs.get("type"), inputs.get("num_bits"), inputs.get("strategy")) == (
        "int",
        8,
        "token",
    )
    return "int8" if by_token and weights.get("symmetric", True) else None


def takes_images(folder: Path) -> bool:
    return "vision_config" in config(folder)


def image_patches(folder: Path) -> int:
    """Return the number of patches in the vision tower's largest input, or 0 if that is unknown."""
    tower = config(folder).get("vision_config") or {}
    size, patch = tower.get("image_size"), tower.get("patch_size")
    return (size // patch) ** 2 if isinstance(size, int) and isinstance(patch, int) else 0


def architecture(folder: Path) -> str:
    """Return the model's `model_type`, or an empty string if it has none."""
    return str(config(folder).get("model_type") or "")


def only_attends(folder: Path) -> bool:
    """Return whether `layer_types` lists only full attention, as in a Granite 4 that is no hybrid."""
    kinds = config(folder).get("layer_types")
    return bool(kinds and all(kind in ("attention", "full_attention") for kind in kinds))


def text_config(folder: Path) -> dict[str, Any]:
    """Return the configuration, with the values of any `text_config` moved to the top level."""
    settings = config(folder)
    return settings | dict(settings.get("text_config") or {})


def is_float32(folder: Path) -> bool:
    settings = config(folder)
    return (settings.get("dtype") or settings.get("torch_dtype")) == "float32"


def context_limit(folder: Path) -> int | None:
    """Return the model's maximum number of positions, or None if its files do not say."""
    settings = text_config(folder)
    with contextlib.suppress(OSError, ValueError):
        settings |= json.loads((folder / "sentence_bert_config.json").read_bytes())
    limits = map(settings.get, ("max_position_embeddings", "n_positions", "max_seq_length"))
    return min((limit for limit in limits if isinstance(limit, int)), default=None)


def longest_input(folder: Path) -> int | None:
    """Return the most tokens that one input may have.

    That is `context_limit`, unless the tokenizer's `model_max_length` is less, or the model is a
    RoBERTa, which keeps two positions for padding.
    """
    limits = [context := context_limit(folder)]
    if "roberta" in architecture(folder):
        limits.append(config(folder).get("max_position_embeddings", 514) - 2)
    with contextlib.suppress(OSError, ValueError):
        tokenizer = json.loads((folder / "tokenizer_config.json").read_bytes())
        tokenizer_limit = tokenizer.get("model_max_length")
        limits.append(tokenizer_limit if context else None)  # it only lowers a known limit
    return min((limit for limit in limits if isinstance(limit, int)), default=None)


def borrowed_code(folder: Path) -> list[tuple[str, str]]:
    """Return each other repository that an `auto_map` names, with the file of its module."""
    found = set()
    for path in folder.glob("*config.json"):
        with contextlib.suppress(OSError, ValueError):
            found.update(
                _REPO_AND_MODULE.findall(json.dumps(_auto_maps(json.loads(path.read_bytes()))))
            )
    return sorted((repository, f"{module}.py") for repository, module in found)


def _auto_maps(table: Any) -> list[Any]:
    if not isinstance(table, dict):
        return []
    return [table.get("auto_map"), *map(_auto_maps, table.values())]


def weight_files(folder: Path) -> list[Path]:
    """Return the weight files. Of several formats, pick the one that the kit's reference loads.

    The reference is the Hugging Face model with which an engine is compared.
    """
    usual = [path for path in folder.glob("*.safetensors") if not path.match(mistral.WEIGHTS)]
    return sorted(usual or [*folder.glob("pytorch_model*.bin")] or folder.glob(mistral.WEIGHTS))


def lacks_mistrals_weights(folder: Path) -> bool:
    """Return whether the folder has Mistral's `params.json` and tokenizer, but not its weights.

    An engine that finds those two files takes the model to be in Mistral's format.
    """
    has_the_rest = (folder / mistral.PARAMS).exists() and mistral.tokenizer_file(folder)
    return bool(has_the_rest) and not any(folder.glob(mistral.WEIGHTS))


def is_whole(folder: Path, weights: bool) -> bool:
    """Return whether the folder has every file that the model needs, with or without `weights`."""
    return not what_is_missing(folder, weights)


def what_is_missing(folder: Path, weights: bool) -> str | None:
    """Return a phrase to follow the folder's name, such as "lacks weights", or None."""
    needed = [config_file(folder), *(path for glob in _FINGERPRINTED for path in folder.glob(glob))]
    needed += _modules(folder)
    if weights:
        needed += [*weight_files(folder), *shards(folder)]
    for path in needed:
        if not path.exists():
            name = path.relative_to(folder)
            return f"has a dangling link for {name}" if path.is_symlink() else f"lacks {name}"
    if not any(any(folder.glob(pattern)) for pattern in (*_TOKENIZERS, *mistral.TOKENIZERS)):
        return "lacks a tokenizer"
    return "lacks weights" if weights and not weight_files(folder) else None


def _modules(folder: Path) -> list[Path]:
    """Return the configuration file of each sentence-transformers module after the model."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        modules = json.loads((folder / "modules.json").read_bytes())
        steps = [m["path"] for m in modules if m["type"].endswith(("Pooling", "Dense"))]
        return [folder / step / "config.json" for step in steps]
    return []


def shards(folder: Path) -> list[Path]:
    """Return the shards that the index names. Without an index, the files' numbers imply them."""
    present, names = weight_files(folder), set[str]()
    indexes = folder.glob(f"*{present[0].suffix}.index.json") if present else ()
    for index in (i for i in indexes if _is_mistrals(i) == _is_mistrals(present[0])):
        try:
            names |= set(map(str, json.loads(index.read_bytes())["weight_map"].values()))
        except FileNotFoundError:
            names.add(index.name)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise UsageError(f"{index} is no index of shards: {error!r}") from None
    for match in filter(
        None, [_NUMBERED_SHARD.fullmatch(path.name) for path in present if not names]
    ):
        stem, last, suffix = match.groups()
        names |= {f"{stem}-{number:05}-of-{last}{suffix}" for number in range(1, int(last) + 1)}
    return [folder / name for name in sorted(names)]


def _is_mistrals(path: Path) -> bool:
    return path.name.startswith("consolidated")


def tensors_in(path: Path) -> dict[str, Any] | None:
    """Return each tensor's entry in a safetensors header, or None for a file of another format."""
    try:
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(header_bytes, 2**26)))
    except ValueError:
        return None
    return {name: tensor for name, tensor in header.items() if "shape" in tensor}


def _shapes_in(path: Path) -> dict[str, tuple[int, ...]] | None:
    tensors = tensors_in(path)
    return None if tensors is None else {name: tuple(t["shape"]) for name, t in tensors.items()}


def tensor_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    files = (_shapes_in(path) or {} for path in weight_files(folder))
    return {name: shape for shapes in files for name, shape in shapes.items()}


def float32_size(folder: Path) -> int:
    """Return the number of bytes that the weights take in float32.

    A file that is not safetensors is taken to hold 16-bit weights.
    """
    total = 0
    for path in weight_files(folder):
        shapes = _shapes_in(path)
        total += 4 * sum(map(math.prod, shapes.values())) if shapes else 2 * path.stat().st_size
    return total


def float32_cache_size(folder: Path, tokens: int) -> int:
    """Return an upper bound on the bytes of a float32 KV cache for this many tokens."""
    settings = {key: value for key, value in text_config(folder).items() if isinstance(value, int)}
    layers = settings.get("num_hidden_layers") or settings.get("n_layer") or 0
    width = settings.get("hidden_size") or settings.get("n_embd") or 0
    if settings.get("head_dim") and settings.get("num_key_value_heads"):
        width = settings["head_dim"] * settings["num_key_value_heads"]
    return int(2 * 4 * layers * width * tokens)  # keys and values, of 4 bytes each


def defining_files(folder: Path) -> list[Path]:
    """Return the files that the fingerprint covers besides the main weights.

    The processor's files are left out, so that the fingerprints of stored runs still match.
    """
    paths = {path for glob in _FINGERPRINTED for path in folder.glob(glob)}
    paths |= {config_file(folder), mistrals_tokenizer(folder) or folder}
    return sorted(path for path in paths if path.is_file())


def processor_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*processor_config.json"))


def fingerprint(folder: Path, both_formats: bool = False) -> str:
    """Return a hash of the weights, the configuration and the tokenizer, wherever the folder is.

    With `both_formats`, it also covers weights in Mistral's format that lie beside Hugging Face's.
    A stored test run (a transcript) of file format 1 or 2 may hold such a fingerprint.
    """
    paths = {*weight_files(folder), *defining_files(folder)}
    paths.update(folder.glob(mistral.WEIGHTS) if both_formats else ())
    lines = [f"{p.relative_to(folder)} {_hash(p)}" for p in sorted(paths) if p.is_file()]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _hash(path: Path) -> str:
    """Return a file's SHA-256.

    A large file is hashed again only if it has changed. Any write changes its ctime, which no tool
    can set back.
    """
    stat = path.stat()
    key = [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    if stat.st_size > 2**24 and (known := shared_cache().get(key)):
        return str(known)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if stat.st_size > 2**24:
        shared_cache().put(key, digest)
    return digest
