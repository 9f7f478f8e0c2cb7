"""One small model, saved in each of the ways that publishers save theirs. `layout_files.py` writes them.

Each must give the answers of the plain folder, offline and through the server. These tests run
where `tiny-llama` is among the models.

- The weights differ in `sharded`, `bin`, `bfloat16` and `untied`.
- `stray_params` and `original_params` have Meta's `params.json`.
- The tokenizer differs in `vocab_and_merges`, `sentencepiece` and `tekken`.
- `mistral_alone`, `mistral_beside` and `mistral3_beside` have Mistral's format.
- `own_code` has code of its own, and `odd_path` an unusual name.
- `hub_cache` is a Hub id with a pinned revision, loaded offline from a cache in which `main` has
  other weights.

A plugin need not load Mistral's format, `tekken` or `own_code`. It must then refuse with an error
that names the cause, unless it does not claim the architecture at all.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_spyre_tests._base.errors import choose
from vllm_spyre_tests._base.files import cache_folder

PREFIX = "layout:"
HUB_ID, PINNED, MAIN = "vllm-spyre-tests/tiny-layout", "1" * 40, "2" * 40
_REVISION = 1
"""Part of a folder's name. Stored transcripts need the same bytes of `plain` and `plain_pieces`."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What its folder holds. Each word names a function of `layout_files.py`."""

    weights: tuple[str, ...] = ("safetensors",)
    tokenizer: tuple[str, ...] = ("tokenizer_json",)
    config: tuple[str, ...] = ("llama",)
    folder: str = "model"
    twin: str = "plain"
    """The layout that the reference loads."""
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    """What its users have to give."""
    architecture: str = "llama"
    ambiguous: bool = False
    """A server may choose its format while it reads the command line."""

    @property
    def float32(self) -> bool:
        return "bfloat16" not in self.weights

    @property
    def multimodal(self) -> bool:
        return "with_a_tower" in self.weights


_IN_THE_CACHE = f"hub/models--{HUB_ID.replace('/', '--')}/snapshots/{PINNED}"
ALL = {
    "plain": Layout(),
    "plain_pieces": Layout(tokenizer=("pieces_json",), twin="plain_pieces"),
    "sharded": Layout(weights=("sharded",)),
    "bin": Layout(weights=("pickled",)),
    "bfloat16": Layout(weights=("bfloat16",), config=("llama", "says_bfloat16")),
    "untied": Layout(weights=("untied",), config=("llama", "says_untied")),
    "stray_params": Layout(config=("llama", "metas_params"), ambiguous=True),
    "original_params": Layout(config=("llama", "metas_params_in_original"), ambiguous=True),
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
        ambiguous=True,
    ),
    "vocab_and_merges": Layout(tokenizer=("vocab_and_merges",)),
    "sentencepiece": Layout(tokenizer=("sentencepiece",), twin="plain_pieces"),
    "tekken": Layout(tokenizer=("tekken",), engine_args={"tokenizer_mode": "mistral"}),
    "own_code": Layout(config=("llama", "own_code"), engine_args={"trust_remote_code": True}),
    "hub_cache": Layout(
        config=("llama", "later_commit"),
        folder=_IN_THE_CACHE,
        engine_args={"model": HUB_ID, "revision": PINNED},
    ),
    "odd_path": Layout(folder="my models/tiny llama (copy) é"),
}


def named(name: str) -> Layout:
    return ALL[choose(name, ALL, "layout", PREFIX)]


def root(name: str) -> Path:
    return cache_folder("models") / f"layout-{name}-r{_REVISION}"


def folder(name: str) -> Path:
    return root(name) / named(name).folder


def judged_by(model: str) -> str | None:
    """For a layout, the model that the reference loads in its place."""
    layout = ALL.get(model.removeprefix(PREFIX)) if model.startswith(PREFIX) else None
    return PREFIX + layout.twin if layout else None


def variables(name: str) -> dict[str, str]:
    """For an engine that loads it."""
    return {"HF_HUB_CACHE": str(root(name) / "hub")} if named(name).folder == _IN_THE_CACHE else {}
