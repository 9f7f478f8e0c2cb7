"""From a model's name to a folder on this machine. What is cached needs no network."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from vllm_spyre_tests._data.errors import UsageError
from vllm_spyre_tests._data.files import cache_folder
from vllm_spyre_tests._models import contents, generated, miniature, tiny, zoo

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "original/*", "runs/*", "coreml/*", "consolidated*"]
_HUB_TIMEOUT = 15
BUILT_IN = (*tiny.NAMES, *zoo.NAMES)


def is_generated(name: str) -> bool:
    return name in BUILT_IN or name.startswith(miniature.PREFIX)


def on_disk(name: str, revision: str | None, model_dir: Path | None) -> Path | None:
    """The model's folder if it is here already. Its weights may still be missing."""
    if name in tiny.NAMES:
        return tiny.build(name, cache_folder("models"))
    if name in zoo.NAMES:
        return generated.of_the_zoo(name)
    if name.startswith(miniature.PREFIX):
        original = on_disk(name.removeprefix(miniature.PREFIX), revision, model_dir)
        whole = original and contents.is_whole(original, weights=False)
        return generated.miniature_of(original, name) if original and whole else None
    if Path(name).is_absolute():
        if not (Path(name) / "config.json").is_file():
            raise UsageError(f"model {name}: there is no config.json in this folder")
        return Path(name)
    if model_dir and (model_dir / name / "config.json").is_file():
        return model_dir / name

    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:
        raise UsageError(f"model {name!r} is neither a folder nor a valid Hub id") from None
    return Path(config).parent if isinstance(config, str) else None


def fetch(
    name: str,
    revision: str | None,
    model_dir: Path | None,
    say: Callable[[str], None],
    weights: bool = True,
) -> Path:
    """The model's folder, downloaded if need be. Without `weights`, only its small files."""
    if name in zoo.NAMES:
        folder = generated.of_the_zoo(name)
    elif name.startswith(miniature.PREFIX):
        original = fetch(name.removeprefix(miniature.PREFIX), revision, model_dir, say, False)
        folder = generated.miniature_of(original, name)
    else:
        return _downloaded(name, revision, model_dir, say, weights)
    if weights:
        generated.add_weights(name, folder, say)
    return folder


def _downloaded(
    name: str,
    revision: str | None,
    model_dir: Path | None,
    say: Callable[[str], None],
    weights: bool,
) -> Path:
    folder = on_disk(name, revision, model_dir)
    if folder and contents.is_whole(folder, weights):
        return folder
    if folder and folder.parent.name != "snapshots":
        raise UsageError(f"model {name}: {folder} lacks its tokenizer or some of its weights")

    from huggingface_hub import snapshot_download

    def download(patterns: list[str]) -> Path:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=_OTHER_RUNTIMES,
                etag_timeout=_HUB_TIMEOUT,
            )
        )

    say(f"downloading {name}" if weights else f"looking up {name}")
    try:
        folder = download(_SMALL_FILES)
        for pattern in ("*.safetensors", "pytorch_model*.bin") if weights else ():
            if not contents.is_whole(folder, weights):
                folder = download([pattern])
    except Exception as error:
        raise UsageError(f"model {name!r}: {_why(error, revision)}") from None
    if not contents.is_whole(folder, weights):
        hint = " It cannot be downloaded while HF_HUB_OFFLINE is set." if offline() else ""
        raise UsageError(f"model {name!r} lacks config.json, a tokenizer or weights.{hint}")
    return folder


def offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "on", "yes")


def _why(error: BaseException, revision: str | None) -> str:
    chain = [error, *filter(None, [error.__cause__])]
    kinds = {kind.__name__ for link in chain for kind in type(link).__mro__}
    if "GatedRepoError" in kinds:
        return "it is gated. Accept its terms on huggingface.co, and set HF_TOKEN"
    if "RevisionNotFoundError" in kinds:
        return f"it has no revision {revision!r}"
    if kinds & {"RepositoryNotFoundError", "HFValidationError"}:
        return (
            f"it is not a folder, a built-in model ({', '.join(BUILT_IN)}) or a repository on "
            "the Hub. Check the spelling, or set HF_TOKEN if it is private"
        )
    if offline():
        return "it is not a folder, it is not cached, and HF_HUB_OFFLINE is set"
    cause = json.dumps(str(chain[-1]).strip().partition("\n")[0][:200])
    return f"it is not cached, and the download failed. Check the spelling and HF_TOKEN: {cause}"
