"""What a model's files say about it."""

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
from vllm_spyre_tests._base.terms import Kind
from vllm_spyre_tests._models import mistral

CONFIGS = ("config.json", mistral.PARAMS)
_TOKENIZERS = ("tokenizer.json", "*.model", "vocab.*", "*.tiktoken")
_NUMBERED = re.compile(r"(.+)-\d{5}-of-(\d{5})(\.\w+)")
_BORROWED = re.compile(r'"(\w[\w.-]*(?:/[\w.-]+)?)--(\w+)\.\w+"')
_DEFINING = (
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
    """Mistral's counts only if there is no other."""
    paths = [folder / name for name in CONFIGS]
    return next((path for path in paths if os.path.lexists(path)), paths[0])


def config(folder: Path) -> dict[str, Any]:
    path = config_file(folder)
    try:
        settings = dict(json.loads(path.read_bytes()))
        return mistral.config(settings) if path.name == mistral.PARAMS else settings
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{path} cannot be read: {error}") from None


def mistrals_tokenizer(folder: Path) -> Path | None:
    """If the model has no other."""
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


def is_fp8(settings: dict[str, Any]) -> bool:
    """Whether this `config.json` is of compressed-tensors' FP8, by tensor or by channel."""
    quantization = settings.get("quantization_config") or {}
    weights = [g.get("weights") or {} for g in (quantization.get("config_groups") or {}).values()]
    schemes = {(w.get("type"), w.get("num_bits"), w.get("strategy")) for w in weights}
    known = {("float", 8, "channel"), ("float", 8, "tensor")}
    return quantization.get("quant_method") == "compressed-tensors" and set() < schemes <= known


def takes_images(folder: Path) -> bool:
    return "vision_config" in config(folder)


def image_patches(folder: Path) -> int:
    """How many the vision tower cuts its largest input into. 0 if there is none, or it does not say."""
    tower = config(folder).get("vision_config") or {}
    size, patch = tower.get("image_size"), tower.get("patch_size")
    return (size // patch) ** 2 if isinstance(size, int) and isinstance(patch, int) else 0


def architecture(folder: Path) -> str:
    return str(config(folder).get("model_type") or "")


def only_attends(folder: Path) -> bool:
    """Its `layer_types` say so, as in a Granite 4 that is no hybrid."""
    kinds = config(folder).get("layer_types")
    return bool(kinds and all(kind in ("attention", "full_attention") for kind in kinds))


def text_config(folder: Path) -> dict[str, Any]:
    """With the values of its language model on top, if it has other parts too."""
    settings = config(folder)
    return settings | dict(settings.get("text_config") or {})


def is_float32(folder: Path) -> bool:
    settings = config(folder)
    return (settings.get("dtype") or settings.get("torch_dtype")) == "float32"


def context_limit(folder: Path) -> int | None:
    """The most positions that the model takes, if its files say."""
    settings = text_config(folder)
    with contextlib.suppress(OSError, ValueError):
        settings |= json.loads((folder / "sentence_bert_config.json").read_bytes())
    limits = map(settings.get, ("max_position_embeddings", "n_positions", "max_seq_length"))
    return min((limit for limit in limits if isinstance(limit, int)), default=None)


def longest_input(folder: Path) -> int | None:
    """The same, but less where the tokenizer says so, or RoBERTa keeps two positions for padding."""
    limits = [context_limit(folder)]
    if "roberta" in architecture(folder):
        limits.append(config(folder).get("max_position_embeddings", 514) - 2)
    with contextlib.suppress(OSError, ValueError):
        told = json.loads((folder / "tokenizer_config.json").read_bytes()).get("model_max_length")
        limits.append(told if limits[0] else None)
    return min((limit for limit in limits if isinstance(limit, int)), default=None)


def borrowed_code(folder: Path) -> list[tuple[str, str]]:
    """Each other repository that an `auto_map` names, with the module's file."""
    found = set()
    for path in folder.glob("*config.json"):
        with contextlib.suppress(OSError, ValueError):
            found.update(_BORROWED.findall(json.dumps(_auto_maps(json.loads(path.read_bytes())))))
    return sorted((repository, f"{module}.py") for repository, module in found)


def _auto_maps(table: Any) -> list[Any]:
    if not isinstance(table, dict):
        return []
    return [table.get("auto_map"), *map(_auto_maps, table.values())]


def weight_files(folder: Path) -> list[Path]:
    """Of a model that is there in several formats, those that the reference loads."""
    usual = [path for path in folder.glob("*.safetensors") if not path.match(mistral.WEIGHTS)]
    return sorted(usual or [*folder.glob("pytorch_model*.bin")] or folder.glob(mistral.WEIGHTS))


def lacks_mistrals_weights(folder: Path) -> bool:
    """An engine that finds Mistral's other files takes the model to be in that format."""
    has_the_rest = (folder / mistral.PARAMS).exists() and mistral.tokenizer_file(folder)
    return bool(has_the_rest) and not any(folder.glob(mistral.WEIGHTS))


def is_whole(folder: Path, weights: bool) -> bool:
    return not what_is_missing(folder, weights)


def what_is_missing(folder: Path, weights: bool) -> str | None:
    """In words that follow the folder's name."""
    needed = [config_file(folder), *(path for glob in _DEFINING for path in folder.glob(glob))]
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
    """The settings of each step that sentence-transformers takes after the model."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        modules = json.loads((folder / "modules.json").read_bytes())
        steps = [m["path"] for m in modules if m["type"].endswith(("Pooling", "Dense"))]
        return [folder / step / "config.json" for step in steps]
    return []


def shards(folder: Path) -> list[Path]:
    """Those that the index names, and those that the others' numbers imply."""
    present, names = weight_files(folder), set[str]()
    indexes = folder.glob(f"*{present[0].suffix}.index.json") if present else ()
    for index in (i for i in indexes if _is_mistrals(i) == _is_mistrals(present[0])):
        try:
            names |= set(map(str, json.loads(index.read_bytes())["weight_map"].values()))
        except FileNotFoundError:
            names.add(index.name)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise UsageError(f"{index} is no index of shards: {error!r}") from None
    for match in filter(None, [_NUMBERED.fullmatch(path.name) for path in present if not names]):
        stem, last, suffix = match.groups()
        names |= {f"{stem}-{number:05}-of-{last}{suffix}" for number in range(1, int(last) + 1)}
    return [folder / name for name in sorted(names)]


def _is_mistrals(path: Path) -> bool:
    return path.name.startswith("consolidated")


def tensors_in(path: Path) -> dict[str, Any] | None:
    """The header's entry for each. None if the file is not safetensors."""
    try:
        with path.open("rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 2**26)))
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
    """The bytes that the weights take in float32."""
    total = 0
    for path in weight_files(folder):
        shapes = _shapes_in(path)
        total += 4 * sum(map(math.prod, shapes.values())) if shapes else 2 * path.stat().st_size
    return total


def float32_cache_size(folder: Path, tokens: int) -> int:
    """The bytes of their keys and values, or more."""
    settings = {key: value for key, value in text_config(folder).items() if isinstance(value, int)}
    layers = settings.get("num_hidden_layers") or settings.get("n_layer") or 0
    width = settings.get("hidden_size") or settings.get("n_embd") or 0
    if settings.get("head_dim") and settings.get("num_key_value_heads"):
        width = settings["head_dim"] * settings["num_key_value_heads"]
    return int(2 * 4 * layers * width * tokens)


def defining_files(folder: Path) -> list[Path]:
    """All but the main weights and the processor's, which stored fingerprints do not cover."""
    paths = {path for glob in _DEFINING for path in folder.glob(glob)}
    paths |= {config_file(folder), mistrals_tokenizer(folder) or folder}
    return sorted(path for path in paths if path.is_file())


def processor_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*processor_config.json"))


def fingerprint(folder: Path, both_formats: bool = False) -> str:
    """A hash of the weights, the configuration and the tokenizer, wherever the folder is.

    A transcript of format 1 or 2 may have one that covers `both_formats` of Mistral's weights.
    """
    paths = {*weight_files(folder), *defining_files(folder)}
    paths.update(folder.glob(mistral.WEIGHTS) if both_formats else ())
    lines = [f"{p.relative_to(folder)} {_hash(p)}" for p in sorted(paths) if p.is_file()]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _hash(path: Path) -> str:
    """Large files are hashed once. Any write changes their ctime, which no tool can set back."""
    stat = path.stat()
    key = [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    if stat.st_size > 2**24 and (known := shared_cache().get(key)):
        return str(known)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if stat.st_size > 2**24:
        shared_cache().put(key, digest)
    return digest
