"""The engines for the suite's tests of starts and switches, and which of them the default run has.

A bare engine gets its model and nothing else: no sizes, no dtype, and only the variables that
choose the backend and its mode. The kit reads back what it chose, and sends a request that fills
the whole context. It does so again with each usual flag alone. The mode and dtype in such a test's
id are those of the planned engine, and the report has the ones that ran. A model whose own sizes
are too large for a test gets its `bare_args`.

An engine may give less than the model declares or a flag asks for, but it must say so. That takes a
line in its log with the size's name and the new value, which is a warning or has a word such as
"capped". It may also refuse a chunk, a block size or a dtype, with an error that names it.

Bare starts use the `tiny-narrow` models: a decoder and a model with images of 2,048 tokens, an
embedding model and a cross-encoder of 512, and as `slow` a decoder of 40,960. On CPU they skip if a
whole context for each of 256 slots would not fit in memory, or the attention scores of a prefill
that has no chunks.

A default run on CPU also starts four bare servers on `rehearsal`, one for each kind of model, so
that the code which only a card reaches runs on every pull request. Naming a backend, a model or a
mode turns that off.
"""

from dataclasses import replace

from vllm_spyre_tests._base.terms import Mode
from vllm_spyre_tests._models import contents, layouts
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._processes import machine

BARE_MARKER, LAYOUTS_MARKER = "vllm_bare", "vllm_layouts"
_USUAL_FLAGS = {"max_model_len", "max_num_seqs", "max_num_batched_tokens"}
_USUAL_SLOTS = 256
"""What vLLM gives an engine that names none."""


def suits(marks: frozenset[str], spec: EngineSpec) -> bool:
    """Each such test costs a start, so it is kept from engines on which it would show nothing new."""
    model = spec.model
    if spec.in_extra_dtype:
        return False
    if BARE_MARKER in marks:
        chosen = model.bare_starts or model.tests == "startup"
        real = not spec.is_default or "full_model" in model.marks
        return (chosen or (model.tests == "all" and real)) and _is_bare_alike(spec)
    if LAYOUTS_MARKER in marks:
        return model.id == "tiny-llama" and spec.in_last_mode
    if "multimodal" in marks:
        return spec.in_last_mode and model.tests != "startup"
    # In the other modes, one engine that has every switch turned is enough.
    return model.tests == "all" and (spec.in_last_mode or not marks & {"slow", "server"})


def _is_bare_alike(spec: EngineSpec) -> bool:
    """Modes that differ only in arguments start alike when bare, so the last stands for them."""
    backend, setup = spec.backend, replace(spec.setup, bare=True)
    last = replace(setup, mode=backend.modes_for(setup.kind)[-1])
    return spec.in_last_mode or backend.environment(setup) != backend.environment(last)


def is_slow(marks: frozenset[str], spec: EngineSpec) -> bool:
    """Where starts are costly, only the plain bare start of a server is left."""
    model, costly = spec.model, spec.backend.costly_starts
    if spec.server and spec.options.layout and not layouts.named(spec.options.layout).ambiguous:
        return True
    if spec.options.layout and spec.setup.multimodal and not spec.server:  # the server has it
        return True
    if BARE_MARKER not in marks:
        return costly or not (
            spec.in_last_mode and spec.is_default and spec.setup.kind == "decoder"
        )
    if not model.bare_starts:
        return True
    of_text, flags = (
        spec.setup.kind == "decoder" and not spec.setup.multimodal,
        spec.options.engine_args,
    )
    if not spec.is_least_parallel or (costly and (flags or not spec.server)):
        return True
    if spec.server:  # a rehearsal starts a server of each kind too
        return bool(flags or not spec.in_last_mode or (spec.backend.rehearsed_by and not of_text))
    if flags:
        return not (of_text and spec.in_last_mode and flags.keys() <= _USUAL_FLAGS)
    return spec.setup.multimodal


def why_too_large(spec: EngineSpec, context: int) -> str | None:
    """On CPU, a plugin that keeps a whole context for each slot would take the machine down.

    So would one without chunks whose attention holds the scores of a whole context at once.
    """
    if spec.backend.hardware != "cpu" or spec.setup.kind != "decoder":
        return None
    context = spec.engine_args.get("max_model_len", context)
    slots = spec.engine_args.get("max_num_seqs", _USUAL_SLOTS)
    needs = {"its cache": contents.float32_cache_size(spec.folder, context * slots)}
    if spec.setup.mode is Mode.CONTINUOUS and not spec.backend.fits_itself:
        heads = contents.text_config(spec.folder).get("num_attention_heads", 1)
        needs["one prefill"] = 4 * context**2 * (2 * heads + 1)  # scores, their softmax, and a mask
    what, need = max(needs.items(), key=lambda pair: pair[1])
    if need < machine.free_memory():
        return None
    return f"with no sizes, {what} may take {need / 1e9:.0f} GB, which is more than is free"
