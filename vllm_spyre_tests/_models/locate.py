"""This module turns a model's name into a folder on this machine. A cached model needs no network."""

import os
from collections.abc import Iterable
from pathlib import Path

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.files import writing_to_the_cache
from vllm_spyre_tests._base.terms import Kind
from vllm_spyre_tests._models import (
    by_type,
    contents,
    damage,
    distinct,
    folders,
    generated,
    hub,
    layouts,
    miniature,
    tiny,
    zoo,
)

BUILT_IN = (*tiny.NAMES, *zoo.NAMES)


def simplest_decoder(quantized: bool = False) -> str:
    """Name the first built-in decoder, or the first one with quantised weights."""
    return zoo.QUANTIZED[0] if quantized else tiny.NAMES[0]


def type_of(name: str, model_dir: Path | None = None) -> str | None:
    """Return the `model_type` if the name is `tiny-TYPE`, a small generated model of that type.

    A built-in model, or a folder of that name in `model_dir`, takes precedence.
    """
    is_taken = name in BUILT_IN or (model_dir and os.path.lexists(model_dir / name))
    return None if is_taken else by_type.type_of(name)


def make(models: Iterable[tuple[str, str | None]], model_dir: Path | None) -> None:
    """Generate the `tiny-TYPE` and `distinct:` models among these names and revisions.

    All of one kind are made in one child process.
    """
    revisions = dict(models)
    copies = list(filter(None, map(distinct.Copy.named, revisions)))
    names = [*revisions, *(copy.original for copy in copies)]
    with writing_to_the_cache():
        generated.of_types(filter(None, (type_of(name, model_dir) for name in names)))
        generated.distinct_copies(
            {c: fetch(c.original, revisions.get(c.name), model_dir, weights=False) for c in copies}
        )


def prefix_of(name: str) -> str:
    """Return the start of a name that makes it a generated copy of another model, such as `tiny:`."""
    if copy := distinct.Copy.named(name):
        return name.removesuffix(copy.original)
    return name.removesuffix(miniature.original_of(name))


def is_generated(name: str) -> bool:
    """Return whether the name is that of a built-in model (`tiny`, `zoo`), or of a generated copy.

    A miniature is a shrunk copy of a real model, and a layout is one way to save a model's files.
    """
    return name in BUILT_IN or name.startswith(layouts.PREFIX) or bool(prefix_of(name))


def on_disk(name: str, revision: str | None, model_dir: Path | None) -> Path | None:
    """Return the model's folder, or None if it is not here yet. Its weights may still be missing."""
    if name in BUILT_IN:
        with writing_to_the_cache():
            if name in zoo.NAMES:
                return generated.zoo_model(name)
            return generated.tiny_model(name)
    if model_type := type_of(name, model_dir):
        return by_type.folder(model_type) if generated.is_made(model_type) else None
    if name.startswith(layouts.PREFIX):
        with writing_to_the_cache():
            return generated.layout(name.removeprefix(layouts.PREFIX))
    if name.startswith(miniature.PREFIX):
        original = on_disk(miniature.original_of(name), revision, model_dir)
        if not (original and contents.is_whole(original, weights=False)):
            return None
        with writing_to_the_cache():
            return generated.miniature_of(original, name)
    if copy := distinct.Copy.named(name):
        original = on_disk(copy.original, revision, model_dir)
        made = original and copy.folder(original)
        return made if made and folders.is_complete(made) else None
    if Path(name).is_absolute():
        if not contents.config_file(Path(name)).is_file():
            raise UsageError(f"model {name}: there is no config.json in this folder")
        return Path(name)
    if model_dir and os.path.lexists(model_dir / name):
        return on_disk(str((model_dir / name).absolute()), None, None)
    return hub.cached(name, revision)


def fetch(
    name: str,
    revision: str | None,
    model_dir: Path | None,
    weights: bool = True,
    kind: Kind | None = None,
) -> Path:
    """Return the model's folder, after downloading or generating whatever is missing.

    Without `weights`, only the small files, such as the configuration and the tokenizer, are needed.
    """
    if model_type := type_of(name, model_dir):
        make([(name, None)], model_dir)
        if cause := by_type.why_unusable(model_type):
            raise UsageError(f"model {name} is unusable: {cause}")
        return by_type.folder(model_type)
    if copy := distinct.Copy.named(name):
        make([(copy.name, revision)], model_dir)
        return copy.folder(fetch(copy.original, revision, model_dir, weights=False))
    if not is_generated(name):
        return _downloaded(name, revision, model_dir, weights, kind)
    if name.startswith(miniature.PREFIX):
        original = fetch(miniature.original_of(name), revision, model_dir, weights=False)
        with writing_to_the_cache():
            folder: Path | None = generated.miniature_of(original, name)
    else:
        folder = on_disk(name, None, None)
    assert folder
    # The `tiny` models and the layouts are generated with their weights.
    if weights and name not in tiny.NAMES and not name.startswith(layouts.PREFIX):
        with writing_to_the_cache():
            generated.add_weights(name, folder)
    return folder


def can_be_downloaded(name: str, folder: Path) -> bool:
    """Return whether the kit may add files from the Hub to this folder.

    A folder that the user names by its path is taken as it is, even if it is in the Hub's cache.
    """
    return hub.is_snapshot(folder) and not Path(name).is_absolute()


def refuse_unusable(name: str, folder: Path, weights: bool) -> None:
    """Raise `UsageError` if a file of the model is missing or damaged."""
    if missing := contents.what_is_missing(folder, weights):
        stuck = hub.offline() and can_be_downloaded(name, folder)
        hint = ", and HF_HUB_OFFLINE is set" if stuck else ""
        raise UsageError(f"model {name}: {folder} {missing}{hint}")
    damage.refuse_damaged(folder, weights)


def _downloaded(
    name: str,
    revision: str | None,
    model_dir: Path | None,
    weights: bool,
    kind: Kind | None,
) -> Path:
    folder = on_disk(name, revision, model_dir)
    if not folder or (can_be_downloaded(name, folder) and _may_get_more(folder, weights)):
        other_meanings = f"a folder, a built-in model ({', '.join(BUILT_IN)}), tiny-TYPE"
        folder = hub.download(name, revision, weights, other_meanings)
    if can_be_downloaded(name, folder) and contents.is_whole(folder, weights):
        hub.fill_in(name, folder, kind)  # usual files that another tool did not download
    refuse_unusable(name, folder, weights)
    return folder


def _may_get_more(folder: Path, weights: bool) -> bool:
    partial = weights and contents.lacks_mistrals_weights(folder)
    return (partial or not contents.is_whole(folder, weights)) and not hub.offline()
