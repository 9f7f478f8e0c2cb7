"""`--resume` continues the run in the report folder. It exits with 4, and changes nothing, if the
plugin, a library, a model, a setting or the selection of tests has changed since.

Give it the options of the first run, though `--budget` and the number of workers may differ. Tests
that finished are not repeated, failed ones included, so to repeat a test, delete its file in
`transcripts/`. The report and the exit code cover the whole run, while `--junitxml` and pytest's
own counts cover only the new part. A run on remote workers cannot be resumed.
"""

# `--resume` exits with 4, and changes nothing, if any of these differ:
# - the plugin's version or files, or the version of Python, vLLM, the kit or the libraries that run
# Hugging Face's model;
# - the fingerprint of a model, or of the reference model that it is compared with;
# - the selected tests, a model's configuration, limits, known failures, prompts, scenario files,
# `--record-only`, `--runxfail`, or the plugin's variables and Spyre's `VLLM_DT_*`.

import hashlib
import importlib.metadata
import importlib.util
import json
import os
from collections.abc import Iterable
from pathlib import Path

from vllm_spyre_tests._base.packages import package_files, package_folder
from vllm_spyre_tests._models import contents
from vllm_spyre_tests._plan.planning import engines_among
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._plan.targets import PluginSource, Target
from vllm_spyre_tests._session.blank_recordings import blank_recording, versions
from vllm_spyre_tests._session.session import Session

_NOT_SETTINGS = ("VLLM_SPYRE_TEST", "SENDNN_INFERENCE_TEST_", "VLLM_API_KEY")
"""Variables with these prefixes are for the kit, and do not count as the plugin's settings."""


def identity_of(session: Session, targets: Iterable[Target], runxfail: bool) -> dict[str, str]:
    """Return a digest of each part of the run, keyed by the words that name it in an error."""
    settings = session.settings
    parts: dict[str, object] = {
        "the setting --record-only": session.record_only,
        "the setting --runxfail": runxfail,
        "the prompts": [getattr(text, "messages", text) for text in settings.prompts],
        "the scenarios": [scenario.compact() for scenario in settings.scenarios.values()],
    }
    targets = list(targets)
    # The installed plugin does not matter to a server that someone else started.
    plugins = (
        set() if settings.base_url else {t.backend.plugin for t in targets if not t.skip_reason}
    )
    for source in (target for target in targets if isinstance(target, PluginSource)):
        known_failures = [failure.compact() for failure in source.known_failures]
        parts[f"the settings of {source.id}"] = [known_failures, sorted(source.unreadable)]
    for spec in engines_among(targets):
        parts[f"the settings of {spec.id}"] = _engine_settings(spec)
        if spec.skip_reason or spec.why_model_is_unusable:
            continue
        weights = [session.references.of_spec(spec).weights.fingerprint]
        if spec.model.reference and spec.starts:  # the engine's weights are not the reference's
            weights.append(contents.fingerprint(spec.folder))
        parts[f"the weights of {spec.id}"] = weights
    for plugin in sorted(plugins):
        parts |= {f"the version of {name}": version for name, version in versions(plugin).items()}
        parts[f"the files of the plugin {plugin}"] = _plugin_file_digests(plugin)
        parts |= {f"the setting {name}": value for name, value in _plugin_variables(plugin).items()}
    return {name: _digest(value) for name, value in parts.items()}


def _engine_settings(spec: EngineSpec) -> object:
    return [
        spec.model.compact(),
        spec.settings.base_url,
        bool(spec.skip_reason),
        blank_recording(spec, "").model_dump(include={"shapes", "claims", "notices"}),
        [failure.compact() for failure in spec.known_failures],
    ]


def _plugin_file_digests(plugin: str) -> dict[str, str]:
    """Return a digest of each file that an engine would import, which may be in a working copy."""
    if files := package_files(plugin):
        root = package_folder(plugin) or files[0].parent
        paths = {str(path.relative_to(root)): path for path in files}
    else:  # The plugin's package has another name than its distribution.
        paths = {str(file): Path(file.locate()) for file in _installed_files(plugin)}
    return {
        name: _file_digest(path)
        for name, path in paths.items()
        if path.is_file() and "__pycache__" not in path.parts
    }


def _installed_files(plugin: str) -> list[importlib.metadata.PackagePath]:
    try:
        listed = importlib.metadata.files(plugin) or []
    except importlib.metadata.PackageNotFoundError:
        return []
    return [file for file in listed if not file.parts[0].endswith(".dist-info")]


def _plugin_variables(plugin: str) -> dict[str, str]:
    prefixes = (f"{plugin.replace('-', '_').upper()}_", "VLLM_DT_")
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(prefixes) and not name.startswith(_NOT_SETTINGS)
    }


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
