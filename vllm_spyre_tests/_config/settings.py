"""A setting comes from the command line, or else the environment, your file or the defaults.

A backend's own configuration file comes between yours and the defaults. The kit reads these
variables, whose names start with `SENDNN_INFERENCE_TEST_` or `VLLM_SPYRE_TEST_`:

- `MODEL_LIST` and `BACKEND_LIST` hold comma-separated names.
- `MODEL_DIR` is the folder that model names are under, which must exist. A model that has no folder
  in it comes from the Hub.
- `ABS_TOL` and `QUANTIZED_ABS_TOL` limit how far a greedy token's probability may be from Hugging
  Face's, in place of the vendor's limits. They hold beside the limits that the kit derives from the
  precision, unless the model is compared with another model's weights.

`VLLM_SPYRE_TESTS_CACHE` moves the kit's cache from `~/.cache/vllm-spyre-tests`, and
`VLLM_SPYRE_TESTS_LOCKS` moves the locks of devices from `/tmp`. `HF_TOKEN` and `HF_HUB_OFFLINE`
work as for Hugging Face.
"""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args
from urllib.parse import urlsplit

from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._backends.base import Backend
from vllm_spyre_tests._backends.core import EngineSetup
from vllm_spyre_tests._base.errors import UsageError, choose
from vllm_spyre_tests._base.files import load
from vllm_spyre_tests._base.terms import Dtype, Mode
from vllm_spyre_tests._config import files, models
from vllm_spyre_tests._config.known_failures import KnownFailureList
from vllm_spyre_tests._config.models import Model
from vllm_spyre_tests._config.prompt_files import read_prompts
from vllm_spyre_tests._config.scenario_files import scenarios_in
from vllm_spyre_tests._config.schema import ConfigFile
from vllm_spyre_tests._models import by_type, locate
from vllm_spyre_tests._records.scenarios import Scenario
from vllm_spyre_tests._records.support import Support

_PREFIXES = ("SENDNN_INFERENCE_TEST_", "VLLM_SPYRE_TEST_")
_COMMAND_LINE = "command line"


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the command line gave."""

    model: Iterable[str] = ()
    backend: Iterable[str] = ()
    mode: Iterable[str] = ()
    dtype: Iterable[str] = ()
    scenario: Iterable[str] = ()
    """Each of these files holds requests and their timing."""
    config: str | None = None
    prompts: str | None = None
    base_url: str | None = None
    strength: int | None = None
    max_starts: int | None = None
    sweep: bool = False
    """True if `-m` names the marker `sweep`, for one short test of each architecture."""


class Settings:
    """One run's settings. All are checked on construction, so bad input fails before any start."""

    def __init__(self, options: Options, folder: Path) -> None:
        self._defaults = files.shipped("defaults")
        self.default_models = {entry.id for entry in self._defaults.content.models or ()}
        self.shipped_models = _listed_in(self._defaults)
        """These are all the models in the kit's defaults, including those for other hardware."""
        self._user = user = files.find(options.config, folder)
        self.file = user.origin
        self.notices: list[str] = []
        """These say what is odd about the settings, though it may be right all the same."""
        for other in files.overruled_by(user):
            self.notices.append(f"{other} is not read, since {user.origin} is")
        self.timeouts, self.release_limits = user.content.timeouts, user.content.qualify
        self.base_url, self.sweep = _checked_base_url(options.base_url), options.sweep
        self.strength = options.strength or 2
        """Every combination of this many factors is to meet in some engine."""
        self.max_starts = options.max_starts or user.content.max_starts

        self.named_models, origin = _names_and_origin(options.model, "MODEL_LIST")
        """The command line or the environment has named these models."""
        self._naming_layer = files.Layer(ConfigFile(), origin, folder)
        self.model_dir = model_dir(folder)
        self.probability_limits_from_env = {
            False: _probability_limit("ABS_TOL"),
            True: _probability_limit("QUANTIZED_ABS_TOL"),
        }
        """The environment gives these limits on a probability.

        The key is True for quantised models.
        """

        names, self.backend_origin = _names_and_origin(options.backend, "BACKEND_LIST")
        if not names:
            names = list(user.content.backends)
            self.backend_origin = user.origin if names else "default"
        self.backends = [
            registry.load(choose(name, registry.names(), "backend", self.backend_origin))
            for name in names
        ] or registry.defaults()
        self.named_backends = self.backends if self.backend_origin == _COMMAND_LINE else []

        modes = [
            Mode(choose(m, map(str, Mode), "mode", _COMMAND_LINE))
            for m in _split_names(options.mode)
        ]
        self.modes = modes or list(user.content.modes)
        dtypes: dict[str, Dtype] = {name: name for name in get_args(Dtype)}
        self.dtypes = [
            dtypes[choose(d, dtypes, "dtype", _COMMAND_LINE)] for d in _split_names(options.dtype)
        ]

        self.prompt_file = self._path(options.prompts, folder, user.content.prompts)
        self.prompts = read_prompts(self.prompt_file) if self.prompt_file else ()
        paths = [folder / name for name in options.scenario]
        self.named_inputs = dict.fromkeys(paths, "--scenario")
        """The command line gave these files. Each maps to the option that named it."""
        if self.prompt_file and options.prompts is not None:
            self.named_inputs[self.prompt_file] = "--prompts"
        if not paths and (scenario_folder := self._path(None, folder, user.content.scenarios)):
            paths, left_out = scenarios_in(scenario_folder, user.origin)
            self.notices += left_out
        self.scenarios = {path: load(Scenario, path, "scenario") for path in paths}

        installed = [registry.load(name) for name in registry.names()]
        self._backend_layers = {
            backend.name: files.of_backend(backend.name, Path(backend.configuration))
            for backend in installed
            if backend.configuration
        }
        self.known_failures = KnownFailureList(self._backend_layers, user)
        kinds = {"cpu", "gpu", "spyre", *(backend.hardware for backend in installed)}
        for hardware in user.content.hardware:
            choose(hardware, kinds, "hardware", f"{user.origin}: hardware")
        self._models = {b.name: self._read_models(b.hardware, b.name) for b in self.backends}
        for hardware in user.content.hardware.keys() - {b.hardware for b in self.backends}:
            owners = [b.name for b in installed if b.hardware == hardware]
            self._read_models(hardware, owners[0] if owners else "")  # only to find mistakes
        self.notices += self.known_failures.doubts(kinds, self._listed_models())
        if self.base_url and len(self.models(self.backends[0])) != 1:
            raise UsageError("--base-url needs exactly one --model: the one to judge the server by")

    def models(self, backend: Backend) -> list[Model]:
        return [m for m in self._models[backend.name] if not self._is_out_of_reach(m, backend)]

    def as_if_named(self, backend: Backend, names: list[str]) -> list[Model]:
        """Return these models as `--model` would give them, with the hardware's settings."""
        return self._read_models(backend.hardware, backend.name, names)

    def claims(self, backend: Backend) -> Support:
        """Return which features and architectures are said to work. The user overrules the backend.

        The server at `--base-url` may run another plugin, so only the user's claims hold for it.
        """
        claims = Support() if self.base_url else backend.claims
        if not self.base_url and (packaged := self._backend_layers.get(backend.name)):
            claims = claims.overruled_by(packaged.content.claims)
        return claims.overruled_by(self._user.content.claims)

    def _is_out_of_reach(self, model: Model, backend: Backend) -> bool:
        """Say whether to leave out a default model that is generated for a `model_type`.

        The backend must claim that type, and transformers must be new enough to generate it.
        """
        name = model.entry.id
        if model.origin == "user" or not name.startswith(by_type.PREFIX) or name in locate.BUILT_IN:
            return False
        model_type = locate.type_of(name, self.model_dir) or ""
        claimed = claimed_decoders(backend, by_type.is_recurrent(model_type))
        return not (model_type in claimed and by_type.suits_vllm())

    def _listed_models(self) -> set[str]:
        """Return the id of every model that is listed for any hardware, whatever this run chose."""
        listed = {model.entry.id for chosen in self._models.values() for model in chosen}
        return listed.union(
            *map(_listed_in, (self._defaults, self._user, *self._backend_layers.values()))
        )

    def _read_models(self, hardware: str, backend: str, names: Sequence[str] = ()) -> list[Model]:
        layers = [self._defaults, self._user]
        if backend in self._backend_layers:
            layers.insert(1, self._backend_layers[backend])
        return models.for_hardware(hardware, layers, names or self.named_models, self._naming_layer)

    def _path(self, given: str | None, folder: Path, configured: str | None) -> Path | None:
        if given is not None:
            return files.path_from(given, folder)
        return files.path_from(configured, self._user.folder) if configured else None


def claimed_decoders(backend: Backend, recurrent: bool = False) -> Collection[str]:
    """Return the `model_type` of each decoder that the backend claims, or else all of vLLM's."""
    setup = EngineSetup(
        mode=backend.modes[-1], shapes=backend.shapes, dtype=backend.dtypes[0], recurrent=recurrent
    )
    return by_type.in_vllm() if (claimed := backend.architectures(setup)) is None else claimed


def _listed_in(layer: files.Layer) -> set[str]:
    entries = list(layer.content.models or ())
    for section in layer.content.hardware.values():
        entries += [*section.add, *section.replace.values()]
    return {models.located(entry.id, layer) for entry in entries}


def model_dir(folder: Path) -> Path | None:
    """Return the folder in which a job keeps its models, each under its Hub id, if one is set."""
    value, origin = _variable("MODEL_DIR")
    if not value:
        return None
    if not (path := files.path_from(value, folder)).is_dir():
        raise UsageError(f"{origin}: {path} is not a folder")
    return path


def _split_names(values: Iterable[str]) -> list[str]:
    parts = (part.strip() for value in values for part in _parts(value))
    return list(dict.fromkeys(filter(None, parts)))


def _parts(value: str) -> list[str]:
    """Split a value at its commas, unless the whole of it names a folder."""
    return [value] if os.path.isdir(value) else value.split(",")  # noqa: PTH112


def _variable(name: str) -> tuple[str, str]:
    """Return the value and the full name of the variable that is set with either prefix."""
    for variable in (prefix + name for prefix in _PREFIXES):
        if value := os.environ.get(variable, "").strip():
            return value, variable
    return "", ""


def _names_and_origin(given: Iterable[str], variable: str) -> tuple[list[str], str]:
    """Return the names from the command line, or else from the variable, and which gave them."""
    if given := list(given):
        if not all(_split_names([value]) for value in given):
            raise UsageError(f"{_COMMAND_LINE}: a model or backend name is empty")
        return _split_names(given), _COMMAND_LINE
    value, origin = _variable(variable)
    return _split_names([value]), origin


def _probability_limit(variable: str) -> float | None:
    value, origin = _variable(variable)
    try:
        if not value or 0 < float(value) < 1:
            return float(value) if value else None
    except ValueError:
        pass
    raise UsageError(f"{origin} is {value!r}, and must be a number between 0 and 1")


def _checked_base_url(url: str | None) -> str | None:
    if url is None:
        return None
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or "@" in parts.netloc or parts.query:
        raise UsageError(
            "--base-url must look like http://127.0.0.1:8000. An API key goes in VLLM_API_KEY"
        )
    return url.strip().rstrip("/").removesuffix("/v1") + "/v1"
