"""Publishers save models in many ways, which the kit calls layouts. It saves one small model in
each layout, and all must give the same answers, offline and through the server.

- `sharded`, `bin`, `bfloat16` and `untied` store the weights in several files, in PyTorch's format,
  in bfloat16, and with a separate output matrix.
- `stray_params` and `original_params` have Meta's `params.json`.
- `vocab_and_merges`, `sentencepiece` and `tekken` store the tokenizer in other ways.
- `mistral_alone`, `mistral_beside` and `mistral3_beside` have Mistral's format.
- `own_code` needs `trust_remote_code`, and `odd_path` has an unusual folder name.
- `hub_cache` is a Hub id with a pinned revision, loaded offline from a cache in which `main` has
  other weights.
- `gptq` has 4-bit weights, and is compared with the same values in float32.
- `scripted` has weights of its own, with which it reasons, answers and calls a tool.

A plugin need not load Mistral's format, `tekken`, `own_code` or `gptq`. It must then refuse with an
error that names the cause, unless the plugin does not claim to support the architecture at all.
"""

# Layout tests run where a built-in model, such as `tiny-llama`, gets every test. The covering array
# also pairs three of the layouts with each generated model.

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_spyre_tests._base.errors import choose
from vllm_spyre_tests._base.files import cache_folder

PREFIX = "layout:"
HUB_ID, PINNED, MAIN = "vllm-spyre-tests/tiny-layout", "1" * 40, "2" * 40
"""These are the Hub id of `hub_cache`, its pinned commit, and the commit of its `main`."""
_REVISION = 1
"""This is part of a folder's name. Stored runs need the same files from each release of the kit."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """`weights`, `tokenizer` and `config` name the functions of `layout_files.py` that write the layout."""

    weights: tuple[str, ...] = ("safetensors",)
    tokenizer: tuple[str, ...] = ("tokenizer_json",)
    config: tuple[str, ...] = ("llama",)
    folder: str = "model"
    """This is the path of the model's folder within the layout's root."""
    reference_layout: str = "plain"
    """The reference (Hugging Face) loads this layout, which has the model in the usual files."""
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    """A user has to give vLLM these arguments to load the layout."""
    architecture: str = "llama"

    @property
    def float32(self) -> bool:
        return "bfloat16" not in self.weights

    @property
    def multimodal(self) -> bool:
        return "with_a_tower" in self.weights  # a vision tower


IN_THE_CACHE = f"hub/models--{HUB_ID.replace('/', '--')}/snapshots/{PINNED}"
ODD_PATH = "my models/tiny llama (copy) é"
ALL = {
    "plain": Layout(),
    "plain_pieces": Layout(tokenizer=("pieces_json",), reference_layout="plain_pieces"),
    "sharded": Layout(weights=("sharded",)),
    "bin": Layout(weights=("pickled",)),
    "bfloat16": Layout(weights=("bfloat16",), config=("llama", "says_bfloat16")),
    "untied": Layout(weights=("untied",), config=("llama", "says_untied")),
    "stray_params": Layout(config=("llama", "metas_params")),
    "original_params": Layout(config=("llama", "metas_params_in_original")),
    "mistral_alone": Layout(
        weights=("consolidated",), tokenizer=("tekken",), config=("params",), architecture="mistral"
    ),
    "mistral_beside": Layout(
        weights=("sharded", "consolidated"),
        tokenizer=("tokenizer_json", "tekken"),
        config=("llama", "says_mistral", "params"),
        architecture="mistral",
    ),
    "mistral3_beside": Layout(
        weights=("with_a_tower", "consolidated_with_a_tower"),
        tokenizer=("tokenizer_json", "tekken"),
        config=("mistral3", "params_with_a_tower"),
        architecture="mistral3",
    ),
    "vocab_and_merges": Layout(tokenizer=("vocab_and_merges",)),
    "sentencepiece": Layout(tokenizer=("sentencepiece",), reference_layout="plain_pieces"),
    "tekken": Layout(tokenizer=("tekken",), engine_args={"tokenizer_mode": "mistral"}),
    "own_code": Layout(config=("llama", "own_code"), engine_args={"trust_remote_code": True}),
    "hub_cache": Layout(
        config=("llama", "later_commit"),
        folder=IN_THE_CACHE,
        engine_args={"model": HUB_ID, "revision": PINNED},
    ),
    "odd_path": Layout(folder=ODD_PATH),
    "gptq": Layout(weights=("gptq",), config=("llama", "says_gptq"), reference_layout="four_bits"),
    "four_bits": Layout(weights=("four_bits",), reference_layout="four_bits"),
    "scripted": Layout(
        weights=("scripted",),
        tokenizer=(),
        config=("llama", "says_scripted"),
        reference_layout="scripted",
    ),
}


def named(name: str) -> Layout:
    return ALL[choose(name, ALL, "layout", PREFIX)]


def root(name: str) -> Path:
    """Return the folder in the cache that holds all files of the layout."""
    return cache_folder("models") / f"layout-{name}-r{_REVISION}"


def folder(name: str) -> Path:
    """Return the folder that an engine is given as its model."""
    return root(name) / named(name).folder


def judged_by(model: str) -> str | None:
    """Return the model that the reference loads in place of a layout, or None for any other model."""
    layout = ALL.get(model.removeprefix(PREFIX)) if model.startswith(PREFIX) else None
    return PREFIX + layout.reference_layout if layout else None


def hub_cache(name: str) -> Path | None:
    """Return the Hub cache in which an engine must look for the layout, if it is given a Hub id."""
    return root(name) / "hub" if named(name).folder == IN_THE_CACHE else None
