"""The kit downloads models into Hugging Face's cache, and uses what other tools have put there.

A cached model is used without asking the Hub, so set `revision` to get a newer commit. If the cache
has no `main`, the kit uses the only commit there, and asks you to set `revision` if there are
several.
"""

# If the cache lacks a usual file, such as `generation_config.json`, the Hub is asked for it, and
# without the Hub the model runs as it is. An embedding model without `modules.json` is then
# refused, because that file says how to pool.

import contextlib
import json
import os
from pathlib import Path

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.log import log, task
from vllm_spyre_tests._base.terms import Kind
from vllm_spyre_tests._models import contents, mistral

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "*.model.v*"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "original/*", "runs/*", "coreml/*"]
_TIMEOUT = 15
_POOLING = "modules.json"
_USUAL: dict[Kind, tuple[str, ...]] = {
    "decoder": ("tokenizer_config.json", "generation_config.json"),
    "embedding": ("tokenizer_config.json", _POOLING, "sentence_bert_config.json"),
}
"""A model can do without these files, so only the Hub knows whether it has them."""
_asked: set[Path] = set()
"""This process has asked the Hub for these files. With some mirrors, the cache forgets a 404."""
_unreachable: set[str] = set()
"""The download of these models failed, so their one cached snapshot stands in for `main`."""


def offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "on", "yes")


def is_snapshot(folder: Path) -> bool:
    return folder.parent.name == "snapshots"


def cached(name: str, revision: str | None) -> Path | None:
    """Return the model's snapshot in the Hub's cache, or None. The Hub is not asked."""
    from huggingface_hub import try_to_load_from_cache

    try:
        found = [try_to_load_from_cache(name, file, revision=revision) for file in contents.CONFIGS]
    except ValueError:
        raise UsageError(f"model {name!r} is neither a folder nor a valid Hub id") from None
    for config in found:
        if isinstance(config, str):
            return Path(config).parent
    return _only_snapshot(name) if (offline() or name in _unreachable) and not revision else None


def _only_snapshot(name: str) -> Path | None:
    """Return the model's one cached snapshot. Downloading a pinned commit writes no `refs/main`."""
    from huggingface_hub import CacheNotFound, scan_cache_dir

    try:
        models = [r for r in scan_cache_dir().repos if (r.repo_type, r.repo_id) == ("model", name)]
    except CacheNotFound:
        return None
    snapshots = (Path(revision.snapshot_path) for model in models for revision in model.revisions)
    found = sorted(folder for folder in snapshots if contents.config_file(folder).exists())
    if len(found) > 1:
        commits = ", ".join(folder.name for folder in found)
        raise UsageError(
            f"model {name!r} is cached at several commits. Set `revision` to one: {commits}"
        )
    return found[0] if found else None


def in_doubt(name: str, folder: Path, kind: Kind | None) -> list[str]:
    """Return the usual files that are neither in the snapshot nor known to be absent from the Hub."""
    from huggingface_hub import try_to_load_from_cache

    usual = (f for f in _USUAL.get(kind or contents.kind(folder), ()) if folder / f not in _asked)
    return [file for file in usual if not try_to_load_from_cache(name, file, revision=folder.name)]


def fill_in(name: str, folder: Path, kind: Kind | None) -> None:
    """Download the usual files that another tool left out of the snapshot.

    If the Hub cannot be reached, only a missing `modules.json` is an error.
    """
    if not (doubtful := in_doubt(name, folder, kind)):
        return
    from huggingface_hub import hf_hub_download, model_info
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        model_info(name, revision=folder.name, timeout=_TIMEOUT)  # a download would retry for long
        for file in doubtful:
            try:
                hf_hub_download(name, file, revision=folder.name, etag_timeout=_TIMEOUT)
            except LocalEntryNotFoundError:  # the Hub did not answer
                raise
            except EntryNotFoundError:
                continue
            _snapshot(name, folder.name, _SMALL_FILES)  # one was left out, so fetch them all
    except Exception:
        if _POOLING in in_doubt(name, folder, kind):
            raise UsageError(pooling_doubt(name, folder)) from None
    _asked.update(folder / file for file in doubtful)


def pooling_doubt(name: str, folder: Path) -> str:
    """Return the message for an embedding model whose `modules.json` may be missing."""
    return (
        f"model {name!r}: the cache lacks {_POOLING}, which says how to pool, and the Hub cannot be "
        f"asked for it. Run once online or, if the model has no such file, give the folder {folder}"
    )


def download(name: str, revision: str | None, weights: bool, others: str) -> Path:
    """Download the model's small files, and its weights if `weights`. Return its snapshot.

    `others` lists what else the name could have meant, for the message if there is no such repository.
    """
    log.info(f"downloading {name}" if weights else f"looking up {name}")
    try:
        folder = _snapshot(name, revision, _SMALL_FILES)
        for pattern in ("*.safetensors", "pytorch_model*.bin") if weights else ():
            if not contents.is_whole(folder, weights):
                folder = _snapshot(name, revision, [pattern], mistral.WEIGHTS)
        if weights and contents.lacks_mistrals_weights(folder):
            folder = _snapshot(name, revision, [mistral.WEIGHTS])
    except UsageError:
        raise
    except Exception as error:
        with contextlib.suppress(UsageError):
            only = None if revision else _only_snapshot(name)
            if only and contents.is_whole(only, weights):
                _unreachable.add(name)
                return only
        raise UsageError(f"model {name!r}: {_why(error, revision, others)}") from None
    return folder


def fetch_borrowed_code(folder: Path) -> None:
    """Download the remote code that `auto_map` names in other repositories, as engines run offline."""
    from huggingface_hub import try_to_load_from_cache

    for repository, module in contents.borrowed_code(folder):
        if not isinstance(try_to_load_from_cache(repository, module), str):
            log.info(f"downloading the code of {repository}")
            try:
                _snapshot(repository, None, ["*.py"])
            except Exception as error:
                why = _why(error, None, "a folder")
                raise UsageError(f"{folder} runs the code of {repository!r}: {why}") from None


def _snapshot(name: str, revision: str | None, patterns: list[str], *unwanted: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:  # They would break the line of progress.
        disable_progress_bars()
    with task(f"downloading {name}", is_announced=False):
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=[*_OTHER_RUNTIMES, *unwanted],
            etag_timeout=_TIMEOUT,
        )
    return Path(folder)


def _why(error: BaseException, revision: str | None, others: str) -> str:
    from huggingface_hub import errors

    chain = [error, *filter(None, [error.__cause__])]

    def is_a(*kinds: type) -> bool:
        return any(isinstance(link, kinds) for link in chain)

    if is_a(errors.GatedRepoError):
        return "it is gated. Accept its terms on huggingface.co, and set HF_TOKEN"
    if is_a(errors.RevisionNotFoundError):
        return f"it has no revision {revision!r}"
    if is_a(errors.RepositoryNotFoundError, errors.HFValidationError):
        return (
            f"it is not {others} or a repository on the Hub. Check the spelling, or set HF_TOKEN if "
            "it is private"
        )
    if offline():
        return "it is not a folder, it is not cached, and HF_HUB_OFFLINE is set"
    cause = json.dumps(str(chain[-1]).strip().partition("\n")[0][:200])
    return f"it is not cached, and the download failed. Check the spelling and HF_TOKEN: {cause}"
