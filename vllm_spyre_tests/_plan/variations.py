"""Make the engines that differ from the planned ones because a test asks for that.

Shapes are an engine's sizes: slots (`max_num_seqs`), context (`max_model_len`), chunk
(`max_num_batched_tokens`), pool (KV cache blocks), volume (a limit on batch times length) and
warmup (the batches that static batching compiles). A bare engine is started without them.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from vllm_spyre_tests._backends.base import Backend
from vllm_spyre_tests._backends.core import SIZE_ARGUMENTS, EngineSetup
from vllm_spyre_tests._base.options import EngineOptions, digest, merged
from vllm_spyre_tests._base.terms import Shapes
from vllm_spyre_tests._config.schema import ModelEntry
from vllm_spyre_tests._models import distinct, layouts, locate
from vllm_spyre_tests._plan.spec import EngineSpec

_ARGUMENTS = SIZE_ARGUMENTS | {"pool": "num_gpu_blocks_override"}


def with_variables(spec: EngineSpec, changes: Mapping[str, str | None]) -> EngineSpec:
    """Return the spec for a test that has changed environment variables. None means unset."""
    if not (changes and spec.starts):
        return spec
    given = {name: value for name, value in changes.items() if value is not None}
    model = spec.model.but(env=spec.model.env | given)
    return replace(spec, parent=spec.planned, model=model, variables_digest=digest(changes))


def with_options(
    planned: EngineSpec, options: EngineOptions, source: Literal["user", "suite"] = "user"
) -> EngineSpec:
    """Return the planned engine with these options applied.

    If the backend or the model cannot give such an engine, `why_options_fail` has the reason.
    """
    if not options.label:  # no option is set
        return planned
    options = EngineOptions.model_validate(options.compact())  # equal options then compare equal
    backend, model, setup = planned.backend, planned.model, planned.setup
    if name := options.layout:  # load a small model whose files are saved in this way
        layout = layouts.named(name)
        model = model.but(
            id=layouts.PREFIX + name,
            revision=None,
            engine_args={**model.engine_args, **layout.engine_args},
        )
        checkpoint = replace(
            planned.checkpoint, float32=layout.float32, architecture=layout.architecture
        )
        planned = replace(planned, parent=planned.planned, checkpoint=checkpoint)
        setup = replace(setup, multimodal=layout.multimodal)
    if options.distinct is not None:
        spared = () if options.with_misread_fields else misread_fields(planned)
        model = model.but(id=distinct.Copy(model.id, options.distinct, spared).name, reference=None)
        planned = replace(
            planned, parent=planned.planned, checkpoint=replace(planned.checkpoint, float32=True)
        )
    shapes, missing = setup.shapes, None
    if options.tight:  # make the pool or the volume so small that a full batch exceeds it
        offered = backend.tight_shapes(setup)
        shapes = offered.get(options.tight, shapes)
        missing = None if options.tight in offered else f"way to make its {options.tight} tight"
    if options.off_grid:
        shapes = _off_the_grid(backend, replace(setup, shapes=shapes))
    if options.switch and options.switch not in backend.switches(setup):
        missing = f"switch {options.switch}"  # a named set of the plugin's variables

    # Sizes in the model's `engine_args` are in its shapes already. Drop any that the test changes.
    shapes = shapes.but(**options.shapes)
    resized = {
        argument
        for name, argument in _ARGUMENTS.items()
        if getattr(shapes, name) != getattr(setup.shapes, name)
    }
    if options.bare:
        resized, setup = set(_ARGUMENTS.values()), replace(setup, bare=True)
    kept = {name: value for name, value in model.engine_args.items() if name not in resized}
    kept |= model.bare_args if options.bare else {}
    if options.speculation == "ngram":  # vLLM needs a step's tokens before it can look a draft up
        kept.pop("async_scheduling", None)
    model = model.but(env=model.env | options.env, engine_args=merged(kept, options.engine_args))
    model = model.but(liveness_only=True) if options.liveness_only else model
    setup = with_sizes_from_arguments(backend, model, replace(setup, shapes=shapes))
    problem = f"{backend.name} has no {missing} in this mode" if missing else None
    if options.speculation == "eagle" and model.id != (llama := locate.simplest_decoder()):
        problem = f"the kit has an EAGLE head only for {llama}"
    takes_any_size = options.bare and backend.hardware == "cpu"  # on CPU an odd size does no harm
    if options.saved_as and not planned.is_generated:
        problem = "the kit saves only generated models in other ways"
    if options.distinct is not None and (planned.checkpoint.quantized or model.trust_remote_code):
        problem = "the kit makes no distinct copy of quantised weights, or of a model's own code"
    if options.with_misread_fields and not misread_fields(planned):
        problem = "no known failure lists a misread field of this model"
    if options.zeroed_memory and not backend.forks_engines:
        problem = "the kit can zero new tensors only in workers that it forks"
    problem = problem or (None if takes_any_size else backend.shape_problem(setup))
    varied = replace(planned, parent=planned.planned, model=model, setup=setup, options=options)
    return replace(varied, why_options_fail=problem, options_from=source, combination={})


def misread_fields(spec: EngineSpec) -> tuple[str, ...]:
    return tuple(sorted({name for known in spec.known_failures for name in known.misreads}))


def with_sizes_from_arguments(
    backend: Backend, entry: ModelEntry, setup: EngineSetup
) -> EngineSetup:
    """Return the setup, with the sizes in the model's `engine_args` copied into its shapes."""
    backend_args = backend.engine_args(setup)
    sizes = {
        name: entry.engine_args[argument]
        for name, argument in SIZE_ARGUMENTS.items()
        if backend_args.get(argument) == getattr(setup.shapes, name)
        and isinstance(entry.engine_args.get(argument), int)
        and entry.engine_args[argument] > 0
    }
    return replace(setup, shapes=setup.shapes.but(**sizes))


def _off_the_grid(backend: Backend, setup: EngineSetup) -> Shapes:
    """Return shapes that are moved off their round values, as far as the backend takes them.

    Round sizes would hide a limit that is rounded, or that leaves padding out.
    """
    shapes, block = setup.shapes, setup.shapes.block
    odd = {  # The offsets matter only in that they are not round.
        "slots": 3,
        "context": shapes.context - (block if backend.whole_blocks else 13),
        "chunk": shapes.chunk + (block if backend.whole_blocks else -7),
        "warmup": [(length, new + 3, batch | 1) for length, new, batch in shapes.warmup],
        "pool": shapes.pool and shapes.pool + 1,
        "volume": shapes.volume and shapes.volume - block * 3 // 2 - 3,
    }
    for name, size in odd.items():
        with contextlib.suppress(ValueError):  # a very small size may drop below 1
            moved = shapes.but(**{name: size})
            shapes = shapes if backend.shape_problem(replace(setup, shapes=moved)) else moved
    return shapes
