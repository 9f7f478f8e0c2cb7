"""Each test of start-up starts an engine of its own, so a default run has only some of them.

A bare engine gets its model and nothing else: no sizes, no dtype, and only the variables that
choose the backend and its mode. The kit reads back what it chose, and sends a request that fills
the whole context. It then repeats the start with one flag at a time. The mode and dtype in such
a test's id are those that the kit would otherwise have set, and the report has the ones that ran. A
model whose own sizes are too large for a test gets the arguments in its setting `bare_args`.

An engine may choose a smaller size than the model declares or a flag asks for, but it must log the
size's name and the new value, in a line that is a warning or has a word such as "capped". The
engine may also refuse a chunk size (`max_num_batched_tokens`), a block size or a dtype, with an
error that names it.

Bare starts use the `tiny-narrow` models: a decoder and a multimodal model with a context of 2,048
tokens, an embedding model and a cross-encoder with 512, and as `slow` a decoder with 40,960. On CPU
they skip if memory could not hold a whole context for each of 256 slots (`max_num_seqs`), or the
attention scores of a prefill that has no chunks.

A default run on CPU also starts four bare servers on `rehearsal`, one for each kind of model. That
backend runs on CPU the code which only Spyre reaches, so every pull request exercises it. Naming a
backend, a model or a mode turns that off.
"""

from dataclasses import replace

from vllm_spyre_tests._base.terms import Mode
from vllm_spyre_tests._models import contents, layouts
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._processes import machine

BARE_MARKER, LAYOUTS_MARKER = "vllm_bare", "vllm_layouts"
_USUAL_FLAGS = {"max_model_len", "max_num_seqs", "max_num_batched_tokens"}
_VLLM_DEFAULT_SLOTS = 256
"""vLLM uses this `max_num_seqs` for an engine that sets none."""


def suits(marks: frozenset[str], spec: EngineSpec) -> bool:
    """Say whether a test of starts or switches, with these markers, runs on this engine.

    Each such test costs a start, so it is kept from engines on which it would show nothing new.
    A switch is a variable or flag that a test changes. The last mode of batching, such as prefix
    caching, builds on the other modes. An extra dtype is one after the backend's first.
    """
    model = spec.model
    if spec.in_extra_dtype:
        return False
    if BARE_MARKER in marks:
        # The setting `tests` names the group of tests that a model gets.
        opts_in = model.bare_starts or model.tests == "startup"
        is_named_or_full_size = not spec.is_default or "full_model" in model.marks
        return (
            opts_in or (model.tests == "all" and is_named_or_full_size)
        ) and _has_a_distinct_bare_start(spec)
    if LAYOUTS_MARKER in marks:
        return model.id == "tiny-llama" and spec.in_last_mode
    if "multimodal" in marks:
        return spec.in_last_mode and model.tests != "startup"
    # Outside the last mode only one test of `suite/test_switches.py` stays: the offline one that
    # changes every switch at once. The others are marked `slow` or `server`.
    return model.tests == "all" and (spec.in_last_mode or not marks & {"slow", "server"})


def _has_a_distinct_bare_start(spec: EngineSpec) -> bool:
    """Modes that differ only in arguments start alike when bare, so the last stands for them."""
    backend, setup = spec.backend, replace(spec.setup, bare=True)
    last = replace(setup, mode=backend.modes_for(setup.kind)[-1])
    return spec.in_last_mode or backend.environment(setup) != backend.environment(last)


def is_slow(marks: frozenset[str], spec: EngineSpec) -> bool:
    """Say whether a test of starts or switches, with these markers, is slow on this engine.

    A slow test is left out by default. Where starts are costly, the default run keeps only the bare
    start of a server with no flags. A layout is one way of saving a model's files.
    """
    model, costly = spec.model, spec.backend.costly_starts
    # A layout is `ambiguous` if its files suggest two formats, and `vllm serve` may pick one.
    if spec.server and spec.options.layout and not layouts.named(spec.options.layout).ambiguous:
        return True
    if spec.options.layout and spec.setup.multimodal and not spec.server:  # a server covers it
        return True
    if BARE_MARKER not in marks:
        return costly or not (
            spec.in_last_mode and spec.is_default and spec.setup.kind == "decoder"
        )
    if not model.bare_starts:
        return True
    is_text_decoder, flags = (
        spec.setup.kind == "decoder" and not spec.setup.multimodal,
        spec.options.engine_args,
    )
    if not spec.is_least_parallel or (costly and (flags or not spec.server)):
        return True
    if spec.server:  # the backend `rehearsed_by` starts a server for each kind of model
        return bool(
            flags or not spec.in_last_mode or (spec.backend.rehearsed_by and not is_text_decoder)
        )
    if flags:
        return not (is_text_decoder and spec.in_last_mode and flags.keys() <= _USUAL_FLAGS)
    return spec.setup.multimodal


def why_too_large(spec: EngineSpec, context: int) -> str | None:
    """Say why a bare start might not fit in this machine's memory, or return None.

    On CPU, a plugin that keeps a whole context for each slot could take the machine down. So could
    a plugin without chunked prefill, whose attention holds the scores of a whole context at once.
    """
    if spec.backend.hardware != "cpu" or spec.setup.kind != "decoder":
        return None
    context = spec.engine_args.get("max_model_len", context)
    slots = spec.engine_args.get("max_num_seqs", _VLLM_DEFAULT_SLOTS)
    needs = {"its cache": contents.float32_cache_size(spec.folder, context * slots)}
    # `fits_itself` means that the platform may change the sizes, as on the backend `native`.
    if spec.setup.mode is Mode.CONTINUOUS and not spec.backend.fits_itself:
        heads = contents.text_config(spec.folder).get("num_attention_heads", 1)
        needs["one prefill"] = 4 * context**2 * (2 * heads + 1)  # float32 scores, softmax and mask
    what, need = max(needs.items(), key=lambda pair: pair[1])
    if need < machine.free_memory():
        return None
    return f"with no sizes, {what} may take {need / 1e9:.0f} GB, which is more than is free"
