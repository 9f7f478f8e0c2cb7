"""A switch is one of the plugin's environment variables, a key of its `additional_config`, or one
of vLLM's flags. To turn a switch is to start an engine with another value for it.

Each switch is a factor of the [covering array](#combinations), so the default run pairs it with
every other switch, model, mode and feature. `-m switches` also starts one engine for each switch
alone. The kit leaves alone a switch that you have set. `doctor` and the report list the switches
that no test turned.

A switch that has a known failure, or that the backend may refuse, is never combined with others, so
that it cannot hide their faults. If an engine is allowed to refuse a switch and its error names
that switch, the engine is started again with the other switches.
"""

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from vllm_spyre_tests._base.covering import pairwise
from vllm_spyre_tests._base.options import EngineOptions, merged
from vllm_spyre_tests._base.packages import package_folder
from vllm_spyre_tests._base.terms import Mode
from vllm_spyre_tests._plan.finding_switches import CONFIG, switches_of
from vllm_spyre_tests._plan.spec import EngineSpec

Cover = Literal["together", "pairwise", "alone"]


@dataclass(frozen=True)
class Turn:
    """One value of one switch."""

    switch: str
    value: str
    label: str
    """An engine that turns only this switch has this at the end of its id."""
    env: Mapping[str, str] = field(default_factory=dict)
    engine_args: Mapping[str, Any] = field(default_factory=dict)


def turns(spec: EngineSpec) -> Iterator[Turn]:
    """Yield each value that is to be tried for each switch of this engine.

    A switch that the user has set is left alone. So is one that the backend has set, unless the
    backend declares values for it.
    """
    declared, given = spec.backend.variable_values(spec.setup), spec.environment
    prefix = spec.backend.plugin.replace("-", "_")
    for name, found in switches_of(spec.backend.plugin).items():
        if name in os.environ or spec.sets(name) or (name in given and name not in declared):
            continue
        values: Sequence[Any] = declared.get(name, found)
        short = re.sub(r"[^\w.-]", "_", name.lower(), flags=re.ASCII)
        short = short.removeprefix(f"{prefix}_").removeprefix(f"{CONFIG}.").strip("_.-")
        for number, value in enumerate(values, start=1):
            label = short + f".{number}" * (len(values) > 1)
            if name.startswith(CONFIG):
                nested = functools.reduce(lambda v, key: {key: v}, name.split(".")[::-1], value)
                yield Turn(name, str(value), label, engine_args=nested)
            else:
                env = {name: value} if isinstance(value, str) else value
                yield Turn(name, env.get(name, label), label, env=env)
    arguments = spec.engine_args
    for name, setting in _flags(spec).items():
        if name not in arguments and name in _flags_of_vllm():
            shown = "half_a_chunk" if name == "long_prefill_token_threshold" else str(setting)
            yield Turn(name, shown, name, engine_args={name: setting})


def _flags(spec: EngineSpec) -> dict[str, Any]:
    """Return values for those of vLLM's flags that change the code path, and not the answers."""
    setup = spec.setup
    flags: dict[str, Any] = {"enforce_eager": True, "safetensors_load_strategy": "eager"}
    if not spec.executor:
        flags["distributed_executor_backend"] = "mp"
    if setup.kind == "decoder":
        flags["scheduling_policy"] = "priority"
    if setup.kind == "decoder" and not setup.recurrent:  # a recurrent state needs that manager
        flags["disable_hybrid_kv_cache_manager"] = True
    if setup.kind == "decoder" and setup.chunks_prefill:
        flags["long_prefill_token_threshold"] = setup.shapes.chunk // 2
    if setup.mode is Mode.PREFIX:
        flags["prefix_caching_hash_algo"] = "sha256_cbor"
    return flags | dict(spec.backend.own_flags(setup))


@functools.cache
def _flags_of_vllm() -> set[str]:
    """Return the names of the flags that the installed vLLM has, as its source shows them."""
    path = (package_folder("vllm") or Path("/none")) / "engine" / "arg_utils.py"
    return set(re.findall(r"(?m)^    (\w+):", path.read_text("utf-8") if path.is_file() else ""))


def engines(spec: EngineSpec, cover: Cover) -> Iterator[EngineOptions]:
    """Yield the options of the engines that turn the switches all together, in pairs or alone."""
    all_turns = list(turns(spec))
    if cover == "alone":
        yield from (EngineOptions(name=turn.label, **options_for([turn])) for turn in all_turns)
        return
    failing = [known.where for known in spec.known_failures if known.where.engines]
    switches: dict[str, dict[str, Turn]] = {}
    for turn in all_turns:
        if not any(where.has_engine(f"{spec.id}-{turn.label}") for where in failing):
            switches.setdefault(turn.switch, {})[turn.label] = turn
    if cover == "together" or len(switches) < 2:
        rows = [{name: next(iter(values)) for name, values in switches.items()}]
    else:
        rows = pairwise({name: ["as it is", *values] for name, values in switches.items()})
    for number, row in enumerate(rows, start=1):
        if chosen := [switches[n][label] for n, label in row.items() if label in switches[n]]:
            name = "together" if cover == "together" else f"pairs{number}"
            yield EngineOptions(name=name, **options_for(chosen))


def options_for(chosen: Sequence[Turn]) -> dict[str, Any]:
    """Return the fields of `EngineOptions` with which an engine turns these switches."""
    arguments: dict[str, Any] = functools.reduce(merged, (t.engine_args for t in chosen), {})
    return {
        "env": {key: value for turn in chosen for key, value in turn.env.items()},
        "engine_args": arguments,
        "may_refuse": tuple(turn.switch for turn in chosen),
    }


def without_switch(spec: EngineSpec, name: str) -> EngineSpec:
    """Return the spec without the variable, the argument or the dotted key of this name."""

    def rest(table: Mapping[str, Any], name: str) -> dict[str, Any]:
        first, _, inner = name.partition(".")
        kept = {key: value for key, value in table.items() if key != name}
        return kept | ({first: rest(kept[first], inner)} if inner and first in kept else {})

    model = spec.model
    model = model.but(env=rest(model.env, name), engine_args=rest(model.engine_args, name))
    return replace(spec, model=model)
