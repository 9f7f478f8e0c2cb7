"""A switch is one of the plugin's environment variables, or one of vLLM's flags.

To turn a switch is to start an engine with another value for it. A few engines are enough to turn
all the switches.

The kit finds the plugin's variables in the table `environment_variables` of its `envs.py`. It turns
each boolean, each list of choices, and each variable for which the backend declares values. It
never guesses at one whose name speaks of a path, an address, a device, reporting or another
precision, and it leaves alone those that you have set. `doctor` and the report list the variables
that no test turned.

The default run turns them all at once, offline and through the server. `-m switches` adds a few
engines that cover every pair, one for each switch alone, and ones that turn them with tensor
parallelism, pooling or images. A switch with a known failure is only turned alone, so that it hides
no other failure. If an engine is allowed to refuse a switch and its error names that switch, the
engine is started again with the other switches.
"""

import ast
import functools
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from vllm_spyre_tests._base.crossings import pairwise
from vllm_spyre_tests._base.options import EngineOptions
from vllm_spyre_tests._base.packages import package_folder
from vllm_spyre_tests._base.terms import Mode
from vllm_spyre_tests._plan.spec import EngineSpec

Cover = Literal["together", "pairwise", "alone"]
_UNSAFE_TO_GUESS = re.compile(
    r"(^|_)(DIRS?|PATHS?|FILES?|ROOT|HOME|URLS?|URI|HOSTS?|ADDR(ESS)?|IP|PORTS?|DEVICES?|BACKEND"
    r"|PLATFORMS?|KEY|SECRET|REQUIRE|DUMMY|FAKE|MOCK|RANDOM|DUMP|PROFIL\w*|TRACE|TELEMETRY|USAGE"
    r"|TRACK|UPLOAD|REMOTE|INSECURE|RAY|MULTIHOST|PATHWAYS|QUANT\w*|FP8|FP4|INT8|INT4|BF16)(_|$)"
)
"""Such variables name a path or device, use the network, forbid a start or change the answers."""


@dataclass(frozen=True)
class Turn:
    """One value of one switch."""

    switch: str
    label: str
    env: Mapping[str, str] = field(default_factory=dict)
    engine_args: Mapping[str, Any] = field(default_factory=dict)


@functools.cache
def variables_of(plugin: str) -> dict[str, tuple[str, ...]]:
    """Return the variables in the plugin's `envs.py`, each with its values but the default."""
    folder = None if plugin == "vllm" else package_folder(plugin)
    return inferred(folder / "envs.py") if folder else {}


def inferred(envs: Path) -> dict[str, tuple[str, ...]]:
    """Return the variables that this `envs.py` declares, each with its values but the default.

    By vLLM's convention, the table `environment_variables` has a function for each variable.
    """
    try:
        nodes = list(ast.walk(ast.parse(envs.read_bytes())))
    except (OSError, SyntaxError):  # the interface check reports a syntax error
        return {}
    found, types = {}, {}
    for node in nodes:
        if isinstance(node, ast.AnnAssign):
            types[ast.unparse(node.target)] = ast.unparse(node.annotation)
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if ast.unparse(target) == "environment_variables":
                for key, reader in zip(node.value.keys, node.value.values, strict=True):
                    if isinstance(key, ast.Constant) and isinstance(name := key.value, str):
                        found[name] = _other_values(name, reader, types.get(name, ""))
    return found


def _other_values(name: str, reader: ast.expr, annotation: str) -> tuple[str, ...]:
    """Infer a variable's values other than its default, from the function that reads it."""
    calls = (node for node in ast.walk(reader) if isinstance(node, ast.Call))
    for call in calls:
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        if given and getattr(given[0], "value", None) == name:
            break
    else:  # the variable is a constant, or is read in a way that cannot be followed
        return ()
    if _UNSAFE_TO_GUESS.search(name):
        return ()
    # The call is like `os.getenv(name, default)` or `env_with_choices(name, default, choices)`.
    default = str(getattr(given[1], "value", None) if given[1:] else None)
    for choices in (node.elts for node in given[2:] if isinstance(node, ast.List | ast.Tuple)):
        values = (str(choice.value) for choice in choices if isinstance(choice, ast.Constant))
        return tuple(value for value in values if value != default)
    source = ast.unparse(reader)
    if not (annotation.startswith("bool") or re.search(r"bool\w*\(| == '1'|'true'", source)):
        return ()
    on, off = ("true", "false") if "'true'" in source and "'1'" not in source else ("1", "0")
    return (off if default.lower() in ("1", "true") else on,)


def turns(spec: EngineSpec) -> Iterator[Turn]:
    """Yield each value that is to be tried for each switch of this engine.

    A switch that the user has set is left alone. So is one that the backend has set, unless the
    backend declares values for it.
    """
    declared, given = spec.backend.variable_values(spec.setup), spec.environment
    variables = variables_of(spec.backend.plugin)
    prefix = spec.backend.plugin.replace("-", "_")
    for name, found in variables.items():
        if name not in {*os.environ, *spec.model.env} and (name in declared or name not in given):
            values = declared.get(name, found)
            for number, value in enumerate(values, start=1):
                label = name.lower().removeprefix(f"{prefix}_") + f".{number}" * (len(values) > 1)
                yield Turn(name, label, env={name: value} if isinstance(value, str) else value)
    for name, setting in _flags(spec).items():
        if name not in spec.engine_args and re.search(
            rf"^    {name}:", _engine_args_source(), re.M
        ):
            yield Turn(name, name, engine_args={name: setting})


def _flags(spec: EngineSpec) -> dict[str, Any]:
    """Return values for those of vLLM's flags that change the code path, and not the answers."""
    setup = spec.setup
    flags: dict[str, Any] = {"enforce_eager": True, "safetensors_load_strategy": "eager"}
    if not spec.executor:
        flags["distributed_executor_backend"] = "mp"
    if setup.kind == "decoder":
        flags |= {"scheduling_policy": "priority", "disable_hybrid_kv_cache_manager": True}
    if setup.kind == "decoder" and setup.chunks_prefill:
        flags["long_prefill_token_threshold"] = setup.shapes.chunk // 2
    if setup.mode is Mode.PREFIX:
        flags["prefix_caching_hash_algo"] = "sha256_cbor"
    return flags


@functools.cache
def _engine_args_source() -> str:
    """Return the source that shows which flags the installed vLLM has."""
    path = (package_folder("vllm") or Path("/none")) / "engine" / "arg_utils.py"
    return path.read_text("utf-8") if path.is_file() else ""


def engines(spec: EngineSpec, cover: Cover) -> Iterator[EngineOptions]:
    """Yield the options of the engines that turn the switches all together, in pairs or alone."""
    all_turns = list(turns(spec))
    if cover == "alone":
        yield from (_options_for_turns(turn.label, [turn]) for turn in all_turns)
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
            yield _options_for_turns(
                "together" if cover == "together" else f"pairs{number}", chosen
            )


def _options_for_turns(name: str, chosen: list[Turn]) -> EngineOptions:
    return EngineOptions(
        name=name,
        env={key: value for turn in chosen for key, value in turn.env.items()},
        engine_args={key: value for turn in chosen for key, value in turn.engine_args.items()},
        may_refuse=tuple(turn.switch for turn in chosen),
    )


def without_switch(spec: EngineSpec, name: str) -> EngineSpec:
    """Return the spec without the variable or the argument of this name."""

    def rest(table: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in table.items() if key != name}

    model = spec.model.but(env=rest(spec.model.env), engine_args=rest(spec.model.engine_args))
    return replace(spec, model=model)
