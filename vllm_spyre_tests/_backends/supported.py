"""On Spyre, the same tests try each model and size that the plugin lists as supported, in its
`model_configs.yaml` and its docs. The plugin must accept each with the listed `max_model_len` and
`max_num_seqs`. No weights are loaded. The kit also tries both sides of the plugin's own limits. For
example, FP8 must be refused with `max_num_seqs=1`, and accepted with 2.
"""

# Each combination is a `Promise`. Under `*_REQUIRE_KNOWN_CONFIG=1` the plugin refuses what it does
# not list. `supported.toml` lists the limits of each release.

import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vllm_spyre_tests._backends import registered
from vllm_spyre_tests._backends.base import Promise
from vllm_spyre_tests._backends.core import EngineSetup
from vllm_spyre_tests._backends.spyre import Spyre
from vllm_spyre_tests._base.checkouts import imported_version
from vllm_spyre_tests._base.terms import Mode, Shapes
from vllm_spyre_tests._models import contents, locate, mistral
from vllm_spyre_tests._records.known_failures import Where

_Table = Mapping[str, Any]
_FACTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
_AS_IN_A_PROMISE = ("sizes", "sets", "host", "then", "refused")
_MISTRALS_NAMES = {usual: own for own, usual in mistral.KEYS.items()}


def promises(backend: Spyre, listing: Path, strict: Mapping[str, str]) -> list[Promise]:
    """Return a promise for each model and size in the plugin's list or its docs.

    `strict` has the environment variables that make the plugin refuse what it does not list.
    """
    release = (imported_version(backend.plugin) or "").partition("+")[0]
    documented = _FACTS["documented"].get(f"{backend.plugin} {release}")
    found = {}
    with registered.models_in(listing) as models:
        for name, entry in [*models.items(), *(documented or {}).items()]:
            hf_config = models.get(name, {}).get("architecture", {}) | _FACTS["sizes"].get(name, {})
            for setup in _setups(entry):
                promise = _promise(backend, name, hf_config, setup, strict)
                found[promise.name] = promise
    return list(found.values())


def limits(backend: Spyre, prefix: str) -> Iterator[Promise]:
    """Yield the limits, if the plugin is the release that has them or a build on top of that."""
    release = Where(plugin=backend.plugin, versions=_FACTS["versions_of_limits"][backend.plugin])
    version = imported_version(backend.plugin) or "0"
    if not (release.is_listed_for(version) or release.is_followed_by(version)):
        return
    for limit in _FACTS["limits"]:
        if limit.get("plugin", backend.plugin) != backend.plugin:
            continue
        folder = locate.fetch(limit["model"], None, None, weights=False)
        kind = contents.kind(folder)
        mode = Mode.CHUNKED if kind == "decoder" else Mode.STATIC
        setup = EngineSetup(mode=mode, shapes=Shapes(), dtype="float16", kind=kind)
        variables = {prefix + name: value for name, value in limit.get("variables", {}).items()}
        yield Promise(
            name=limit["name"],
            files={"config.json": contents.config(folder)},
            engine_args={**backend.engine_args(setup), **limit.get("engine_args", {})},
            environment={**backend.environment(setup), **variables, **limit.get("environment", {})},
            **{key: limit[key] for key in _AS_IN_A_PROMISE if key in limit},
        )


def _setups(entry: _Table) -> Iterator[EngineSetup]:
    for offer in entry.get("continuous_batching_configs", ()):
        # A context must be a whole number of blocks, so that is what a user asks for.
        context = round(offer["max_model_len"] / Shapes().block) * Shapes().block
        shapes = Shapes(context=context, slots=offer["max_num_seqs"], chunk=1024)
        size = offer["tp_size"]
        yield EngineSetup(mode=Mode.CHUNKED, shapes=shapes, dtype="float16", tensor_parallel=size)
    for offer in entry.get("static_batching_configs", ()):
        for shape in offer["warmup_shapes"]:
            length, new, batch = shape["prompt_len"], shape.get("new_tokens"), shape["batch_size"]
            warmup = ((length, new or 1, batch),)
            yield EngineSetup(
                mode=Mode.STATIC,
                shapes=Shapes(context=length + (new or 0), slots=batch, warmup=warmup),
                dtype="float16",
                kind="decoder" if new else "embedding",
                tensor_parallel=offer["tp_size"],
            )


def _promise(
    backend: Spyre, model: str, hf_config: _Table, setup: EngineSetup, strict: Mapping[str, str]
) -> Promise:
    shapes, ranks = setup.shapes, setup.tensor_parallel
    arguments = {**backend.engine_args(setup), "tensor_parallel_size": ranks}
    if mistral.PARAMS in (files := _files(hf_config, setup)):
        arguments["config_format"] = "mistral"  # vLLM needs weights to detect it
    return Promise(
        name=f"{model} on {ranks} card(s), with {shapes.slots} x {shapes.context} tokens",
        files=files,
        engine_args=arguments,
        environment={**backend.environment(setup), **strict},
        sizes={"context": shapes.context, "slots": shapes.slots},
    )


def _files(hf_config: _Table, setup: EngineSetup) -> dict[str, Any]:
    """Return the model's configuration file, by its name.

    The plugin's list has only the keys that tell its models apart, and `supported.toml` the rest.
    """
    rest = _FACTS["types"].get(hf_config["model_type"], {})
    if hf_config["model_type"] == "pixtral":  # vLLM's name for a model in Mistral's own format
        text = {_MISTRALS_NAMES.get(key, key): n for key, n in hf_config["text_config"].items()}
        tower = rest["vision_encoder"] | hf_config["vision_config"]
        return {mistral.PARAMS: rest | text | {"vision_encoder": tower}}
    config: dict[str, Any] = {"torch_dtype": "bfloat16", **rest}
    for key, value in hf_config.items():
        config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
    if "quantization_config" in hf_config:
        config["quantization_config"] |= _FACTS["fp8"]
    if hf_config["model_type"] == "granitemoehybrid":  # its dense models have no Mamba layer
        config["layer_types"] = ["attention"] * hf_config["num_hidden_layers"]
    if setup.kind != "decoder":  # RoBERTa's first two positions are not for tokens
        config.setdefault("max_position_embeddings", max(setup.shapes.context, 512) + 2)
    return {"config.json": config}
