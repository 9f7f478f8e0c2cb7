"""The covering array combines these factors. A failure's line `combination:` shows their values.

- `model` has one model for each mix of architecture, images, quantisation and kind. Generated
  models are preferred, and of several that are alike, the first in the list stands for all.
- `backend` is `eager` or `rehearsal` in a default run on CPU. Naming a backend, a model or a mode
  leaves `rehearsal` out.
- `mode`, `dtype` and `tensor_parallel` have the values that the backend and the configuration give.
- `interface` is `offline` or `server`.
- `sizes` is `small` for the configured sizes, `none` for an engine that chooses its own, `off_grid`
  for sizes that are not round, and `past_caps` for more than the plugin grants. With `none`, a
  model whose context would fill the memory still gets a `max_model_len`.
- `cache` is `roomy`, or it is a `tight_pool` or a `tight_volume` that a full batch exceeds.
- `saved_as` says how a generated model is saved: `usual`, `sharded` (in several files, under an odd
  path), `bin` (PyTorch's format), or `hub` (a Hub id with a pinned revision).
- `lora`, `speculation`, `kv_transfer` and `parallel` (pipeline or data) turn those features on.
- Each [switch](#switches) is a factor too. Its first value is `default`.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from vllm_spyre_tests._backends.core import SIZE_ARGUMENTS
from vllm_spyre_tests._base.covering import Row
from vllm_spyre_tests._base.options import SavedAs
from vllm_spyre_tests._base.terms import Capability, Mode
from vllm_spyre_tests._plan import switches
from vllm_spyre_tests._plan.spec import Choice, EngineSpec

_BLOCKS_OF_A_BOUNDED_CONTEXT = 3
_SLOTS_PAST_THE_CAP = 5


def values_of(spec: EngineSpec, with_dtype: bool) -> Row:
    """Return the values that a planned engine has before any option is changed."""
    return {
        "model": spec.short_name,
        "backend": spec.backend.name,
        "mode": spec.setup.mode.value,
        **({"dtype": spec.setup.dtype} if with_dtype else {}),
        "tensor_parallel": str(spec.setup.tensor_parallel),
        "interface": "server" if spec.server else "offline",
    }


def choices_for(spec: EngineSpec) -> Iterator[Choice]:
    """Yield each value that would change this engine's options, also if the engine cannot have it."""
    yield from _sizes(spec)
    yield from _tight_caches(spec)
    yield from _layouts(spec)
    for feature in spec.features:
        yield from feature.choices(spec)
    yield from _switches(spec)


def _sizes(spec: EngineSpec) -> Iterator[Choice]:
    setup, model = spec.setup, spec.model
    # The kit gives a bare engine no mode and no dtype, and here those are factors of their own.
    others = {
        name: value
        for name, value in spec.backend.engine_args(setup).items()
        if name not in SIZE_ARGUMENTS.values()
    }
    bounded = {}
    if setup.kind == "decoder" and setup.mode is not Mode.STATIC and not model.bare_starts:
        context = _BLOCKS_OF_A_BOUNDED_CONTEXT * setup.shapes.block
        if Capability.CHUNKED_PREFILL in spec.capabilities:
            # A prompt has two chunks. With an image it is filled up to a whole chunk of the default
            # size, which may be the usual context.
            context += setup.shapes.chunk + setup.shapes.context * setup.multimodal
        bounded["max_model_len"] = context
    yield Choice(
        factor="sizes",
        plain="small",
        value="none",
        options={"bare": True, "engine_args": others | bounded},
        mark="startup",
        why_not=_why_not_bare(spec),
        excludes={"cache": "an engine that chooses its own sizes cannot be given a small cache"},
    )
    yield Choice(factor="sizes", plain="small", value="off_grid", options={"off_grid": True})
    if cap := spec.backend.max_slots:
        given = dict(spec.backend.engine_args(setup))
        yield Choice(
            factor="sizes",
            plain="small",
            value="past_caps",
            # As a bare engine, it may run with other sizes than those that it is given.
            options={
                "bare": True,
                "engine_args": given | {"max_num_seqs": cap + _SLOTS_PAST_THE_CAP},
            },
            mark="startup",
            why_not="only a decoder takes `max_num_seqs`" * ("max_num_seqs" not in given),
            excludes={
                "cache": "an engine that chooses its own sizes cannot be given a small cache"
            },
        )


def _why_not_bare(spec: EngineSpec) -> str | None:
    if not (spec.is_generated or spec.model.bare_starts):
        return "a model without `bare_starts` may be too large to start with no sizes"
    backend, setup = spec.backend, spec.setup
    if backend.pads_by_blocks(setup):
        # Below float32, the kit sends dozens of prompts to measure the engine's noise.
        others = (replace(setup, mode=mode) for mode in backend.modes_for(setup.kind))
        is_avoidable = spec.precision != "float32" and not all(map(backend.pads_by_blocks, others))
        if is_avoidable or not spec.server:
            return "each prompt would be padded to a default chunk of a thousand tokens or more"
    return None


def _tight_caches(spec: EngineSpec) -> Iterator[Choice]:
    fits = spec.backend.fits_tight_shapes(spec.checkpoint.architecture)
    for limit in spec.backend.tight_shapes(spec.setup) if spec.setup.kind == "decoder" else ():
        yield Choice(
            factor="cache",
            plain="roomy",
            value=f"tight_{limit}",
            options={"tight": limit},
            mark="pressure",
            why_not="the kit cannot size a small cache for this model's attention" * (not fits),
        )


def _layouts(spec: EngineSpec) -> Iterator[Choice]:
    for layout in get_args(SavedAs):
        yield Choice(
            factor="saved_as",
            plain="usual",
            value=layout,
            options={"saved_as": layout},
            mark="startup",
            why_not="the kit saves only generated models in other ways" * (not spec.is_generated),
        )


def _switches(spec: EngineSpec) -> Iterator[Choice]:
    for turn in switches.turns(spec):
        # A refusal costs a second start, and shows nothing about the switch's pairs.
        is_lacking = turn.switch in (spec.backend.may_refuse or ())
        yield Choice(
            factor=turn.switch,
            plain="default",
            value=turn.value,
            options=switches.options_for([turn]),
            label=turn.label,
            mark="switches",
            why_not=f"{spec.backend.plugin} may refuse it" * is_lacking,
        )
