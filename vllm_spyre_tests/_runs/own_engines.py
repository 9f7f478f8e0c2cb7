"""Engines that differ from the planned ones, because a test asks for that."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import replace

from vllm_spyre_tests._backends.base import SIZE_ARGUMENTS, Backend, EngineSetup
from vllm_spyre_tests._data.options import EngineOptions, digest
from vllm_spyre_tests._data.terms import Shapes
from vllm_spyre_tests._runs.planning import with_sizes_from_arguments
from vllm_spyre_tests._runs.targets import Target

_ARGUMENTS = SIZE_ARGUMENTS | {"pool": "num_gpu_blocks_override"}
_PYTESTS_OWN = ("PYTEST_CURRENT_TEST", "PYTEST_VERSION")


class OwnEngines:
    """Gives the same target for the same wish, so that it is started once."""

    def __init__(self) -> None:
        self._made: dict[tuple[Target, str], Target] = {}
        self.usual_variables: dict[str, str | None] | None = None
        """Once this is set, any other value in this process is meant for the engine too."""

    def with_options(self, planned: Target, options: EngineOptions) -> Target:
        if not options.label:
            return planned
        key = planned, digest(options.compact())
        if key not in self._made:
            self._made[key] = _with_options(planned, options)
        return self._made[key]

    def of(self, planned: Target) -> list[Target]:
        return [target for (parent, _), target in self._made.items() if parent is planned]

    def with_changed_variables(self, target: Target) -> Target:
        if self.usual_variables is None or target.url:
            return target
        changes = changed_since(self.usual_variables)
        if not changes:
            return target
        key = target, digest(changes)
        if key not in self._made:
            given = {name: value for name, value in changes.items() if value is not None}
            model = target.model.but(env=target.model.env | given)
            self._made[key] = replace(target, model=model, patched=key[1])
        return self._made[key]


def changed_since(before: Mapping[str, str | None]) -> dict[str, str | None]:
    """This process's variables that differ. None is one that has been removed."""
    names = {*before, *os.environ}.difference(_PYTESTS_OWN)
    return {n: os.environ.get(n) for n in names if os.environ.get(n) != before.get(n)}


def _with_options(planned: Target, options: EngineOptions) -> Target:
    backend, model, setup = planned.backend, planned.model, planned.setup
    shapes, lacks = setup.shapes, None
    if options.tight:
        offered = backend.tight_shapes(setup)
        shapes = offered.get(options.tight, shapes)
        lacks = None if options.tight in offered else f"way to make its {options.tight} tight"
    if options.off_grid:
        shapes = _off_the_grid(backend, replace(setup, shapes=shapes))
    if options.switch and options.switch not in backend.switches(setup):
        lacks = f"switch {options.switch}"

    # The model's sizes have become its shapes, and must not overrule those that the test asks for.
    shapes = shapes.but(**options.shapes)
    resized = {
        argument
        for name, argument in _ARGUMENTS.items()
        if getattr(shapes, name) != getattr(setup.shapes, name)
    }
    kept = {name: value for name, value in model.engine_args.items() if name not in resized}
    if options.speculation == "ngram":  # vLLM needs a step's tokens before it can look a draft up
        kept.pop("async_scheduling", None)
    model = model.but(env=model.env | options.env, engine_args=kept | options.engine_args)
    setup = with_sizes_from_arguments(backend, model, replace(setup, shapes=shapes))
    unfit = f"{backend.name} has no {lacks} in this mode" if lacks else backend.shape_problem(setup)
    return replace(planned, model=model, setup=setup, options=options, unfit=unfit)


def _off_the_grid(backend: Backend, setup: EngineSetup) -> Shapes:
    """Round sizes hide a limit that is rounded, or that leaves padding out.

    A size stays as it is if the backend would not take the odd one.
    """
    shapes, block = setup.shapes, setup.shapes.block
    odd = {
        "slots": 3,
        "context": shapes.context - (block if backend.whole_blocks else 13),
        "chunk": shapes.chunk + (block if backend.whole_blocks else -7),
        "warmup": [(length, new + 3, batch | 1) for length, new, batch in shapes.warmup],
        "pool": shapes.pool and shapes.pool + 1,
        "volume": shapes.volume and shapes.volume - block * 3 // 2 - 3,
    }
    for name, size in odd.items():
        with contextlib.suppress(ValueError):  # nothing is left of a very small one
            moved = shapes.but(**{name: size})
            shapes = shapes if backend.shape_problem(replace(setup, shapes=moved)) else moved
    return shapes
