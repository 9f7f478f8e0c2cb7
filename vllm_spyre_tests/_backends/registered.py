"""With `registered_shapes = true`, a model gets the sizes that the installed Spyre plugin lists for
it.

The model is found in the plugin's `config/model_configs.yaml` by its id, or else by the
architecture in `config.json`. For each mode and tensor-parallel size, the kit takes the largest
sizes that are listed, and starts no engine if none are. The chunk (`max_num_batched_tokens`) is the
default of the plugin's server: 512 on sendnn-inference, and 1,024 on vllm-spyre. Keys under the
model's setting `shapes` win over all of these.
"""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from vllm_spyre_tests._backends.core import EngineSetup
from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.terms import Mode, Shapes

_Table = Mapping[str, Any]


def shapes_in(listing: Path, model: str, config: _Table, setup: EngineSetup) -> Shapes | None:
    """Return the largest shapes listed for the mode and the tensor-parallel size, if any."""
    with models_in(listing) as models:
        entry = _entry_for(models, model, config)
        if setup.mode is Mode.STATIC:
            return _static(entry.get("static_batching_configs", []), setup)
        return _continuous(entry.get("continuous_batching_configs", []), setup)


@contextlib.contextmanager
def models_in(listing: Path) -> Iterator[dict[str, _Table]]:
    """Give the models in the plugin's list. An error in the `with` block is blamed on that file."""
    try:
        yield yaml.safe_load(listing.read_bytes())["models"]
    except (OSError, yaml.YAMLError, LookupError, AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"{listing}: the plugin's models cannot be read: {error!r}") from None


def _entry_for(models: Mapping[str, _Table], model: str, config: _Table) -> _Table:
    """Find the model by name, or else (for a folder) by the matching entry with the most keys."""
    if model in models:
        return models[model]
    fitting = [entry for entry in models.values() if _fits(entry["architecture"], config)]
    return max(fitting, key=lambda entry: len(entry["architecture"]), default={})


def _fits(pattern: object, value: object) -> bool:
    if isinstance(pattern, dict) and isinstance(value, dict):
        return all(_fits(part, value.get(key)) for key, part in pattern.items())
    return pattern == value


def _static(offers: list[_Table], setup: EngineSetup) -> Shapes | None:
    choices = [
        # A pooling model generates nothing, and its engine ignores the number of new tokens.
        [
            (s["prompt_len"], s.get("new_tokens") or 1, s["batch_size"])
            for s in offer["warmup_shapes"]
        ]
        for offer in offers
        if offer["tp_size"] == setup.tensor_parallel
    ]
    if not choices:
        return None
    largest = max(choices, key=lambda warmup: sum(length * batch for length, _, batch in warmup))
    return setup.shapes.but(warmup=largest)


def _continuous(offers: list[_Table], setup: EngineSetup) -> Shapes | None:
    choices = [
        setup.shapes.but(slots=offer["max_num_seqs"], context=offer["max_model_len"])
        for offer in offers
        if offer["tp_size"] == setup.tensor_parallel
    ]
    return max(choices, key=lambda shapes: shapes.slots * shapes.context, default=None)
