"""The Spyre plugin, called vllm-spyre or sendnn-inference, has two ways of running on CPU.

`eager` is the default. It computes in float32, even where vLLM reports bfloat16, so it gets the
limits of float32. Models that take images, and sendnn-inference's embedding models, get the limits
of float16.

`inductor` compiles the model, and runs only if you ask for it. It computes in float16, except that
vllm-spyre leaves a float32 checkpoint as it is.

To save time, the kit sets `*_SIMPLE_COMPILE_BACKEND=eager` and `*_UPDATE_THREAD_CONFIG=0` on both,
and `TORCHDYNAMO_DISABLE=1` on `eager`, unless you have set them. The `*` is `VLLM_SPYRE` or
`SENDNN_INFERENCE`. One engine of a default run goes without these variables.

sendnn-inference's architecture `granite_swa` is not tested, because the pinned transformers has no
such model to compare with.
"""

import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_spyre_tests._backends import registered
from vllm_spyre_tests._backends.base import Backend
from vllm_spyre_tests._backends.core import EngineSetup, ranks_on_cpu
from vllm_spyre_tests._base.files import cache_folder
from vllm_spyre_tests._base.packages import installed_version, package_folder
from vllm_spyre_tests._base.terms import (
    Capability,
    Counted,
    Dtype,
    Figure,
    Kind,
    Mode,
    Precision,
    Shapes,
)
from vllm_spyre_tests._records.transcripts import EngineFacts

_PREFIXES = {"sendnn-inference": "SENDNN_INFERENCE_", "vllm-spyre": "VLLM_SPYRE_"}
_SERVER_DEFAULT_CHUNK = {"sendnn-inference": 512, "vllm-spyre": 1024}
_DEFAULT_WARMUP_PROMPT_LENGTH = {"sendnn-inference": 512, "vllm-spyre": 64}
_BLOCK = 64
_MAX_SLOTS = 32
_WITH_IMAGES = ("llava_next", "mistral3")
_DECODERS = ("llama", "granite", "granitemoehybrid", "gpt_bigcode", *_WITH_IMAGES)
_WARMUP_VARIABLES = ("WARMUP_PROMPT_LENS", "WARMUP_NEW_TOKENS", "WARMUP_BATCH_SIZES")
_SPEEDUPS = {"SIMPLE_COMPILE_BACKEND": "eager", "UPDATE_THREAD_CONFIG": "0"}
"""The first compiles only the gathering of logprobs, which takes many seconds. Without the second,
the plugin gives every engine all the cores.
"""
_OWN_METRICS: Mapping[str, Counted] = {
    "sendnn:decode_batch": "decoding",
    "sendnn:paused": "paused",
    "sendnn:pause_events_total": "pauses",
    "sendnn:resume_events_total": "resumes",
}
_OWN_FIGURES: Mapping[str, Figure] = {
    "num_chunked_prefills": "prefill steps",
    "prefix_cache_hit_pct": "share of chunks skipped",
    "queued_time_s": "seconds",
    "prefill_elapsed_s": "seconds of the whole prefill",
    "prefill_busy_s": "seconds in prefill steps",
    "prefill_idle_s": "seconds between prefill steps",
    "chunk_prefill_latencies_s": "seconds of each prefill step",
    "decode_latencies_s": "seconds of each decode step",
    "chunk_prefill_start_times_s": "start of each prefill step",
    "decode_start_times_s": "start of each decode step",
    "tkvs": "length in each step",
    "left_padding_blocks": "padding blocks in each decode step",
    "pause_start_times_s": "start of each pause",
    "pause_latencies_s": "seconds of each pause",
    "was_missing_blocks": "whether it waited for blocks",
}
_NEW_DECODERS = ("qwen3", "granite_swa")
_MAY_REFUSE = (
    *(
        "prompt_logprobs",
        "lora",
        "speculation",
        "pipeline",
        "expert_parallel",
        "kv_transfer",
        "ray",
    ),
    *("sleep", "reload_weights", "scheduling_policy", "long_prefill_token_threshold", "own_code"),
    *("thinking_token_budget", "logprob_token_ids", "gptq"),
)
"""The plugin lacks these features. It refuses some, and would be right to refuse the rest."""


def spyre_plugin() -> str | None:
    """Return the name under which the Spyre plugin is installed, or None."""
    return next((name for name in _PREFIXES if installed_version(name)), None)


class Spyre(Backend):
    """What all of the plugin's backends share. `Backend` explains the members.

    Shapes are an engine's sizes: slots (`max_num_seqs`), context (`max_model_len`), chunk
    (`max_num_batched_tokens`), pool (KV cache blocks) and volume (a limit on batch times length).
    """

    compiler = ""
    """The plugin's name for the dynamo backend."""
    shapes = Shapes()
    env_rendezvous = True
    caps_max_tokens = False
    may_refuse: Collection[str] | None = _MAY_REFUSE
    switch_capabilities = {"no_pausing": [Capability.NEVER_PAUSES]}
    volume_variable = "VLLM_DT_MAX_BATCH_TKV_LIMIT"
    compile_caches: Collection[str] = ("TORCHINDUCTOR_CACHE_DIR", "TORCH_SENDNN_CACHE_DIR")

    def __init__(self) -> None:
        self.plugin = spyre_plugin() or "vllm-spyre"
        self._prefix = _PREFIXES[self.plugin]
        self.legacy = self.plugin == "vllm-spyre"
        """True for vllm-spyre, which is releases 1.x. sendnn-inference is 2.x."""
        self.max_slots = None if self.legacy else _MAX_SLOTS
        self.modes = tuple(Mode) if self.legacy else (Mode.CHUNKED, Mode.PREFIX)
        self.capabilities = (
            Capability.RAW_LOGPROBS,
            Capability.SEEDS,
            Capability.SEEDED_REPLAY,
            Capability.POOLING,
            Capability.QUANTIZED,
            *(() if self.legacy else (Capability.STRUCTURED_OUTPUT, Capability.PAUSING)),
        )
        if not self.legacy:
            self.own_metrics, self.own_figures = _OWN_METRICS, _OWN_FIGURES
            self.variables_for_figures = {f"{self._prefix}BENCH_METRICS_ENABLED": "1"}

    def unavailable(self) -> str | None:
        if not spyre_plugin():
            return "the Spyre plugin (sendnn-inference or vllm-spyre) is not installed"
        return super().unavailable()

    def environment(self, setup: EngineSetup) -> Mapping[str, str]:
        variables = {}
        if self.legacy:
            variables["USE_CB"] = str(int(setup.mode is not Mode.STATIC))
            variables["USE_CHUNKED_PREFILL"] = str(int(setup.chunks_prefill))
        if setup.mode is Mode.STATIC and not setup.bare:  # a bare start is given no sizes
            for name, column in zip(
                _WARMUP_VARIABLES, zip(*setup.shapes.warmup, strict=True), strict=True
            ):
                variables[name] = ",".join(map(str, column))
        elif (
            setup.mode is Mode.STATIC
            and setup.shapes.context < _DEFAULT_WARMUP_PROMPT_LENGTH[self.plugin]
        ):
            # The default warm-up prompt exceeds the context, so even a bare start must set it.
            variables[_WARMUP_VARIABLES[0]] = str(setup.shapes.context)
        return {**self.import_environment(), **{self._prefix + k: v for k, v in variables.items()}}

    def engine_args(self, setup: EngineSetup) -> Mapping[str, Any]:
        if setup.mode is Mode.STATIC:  # Users give it no flags, so the plugin's defaults must work.
            return {}
        arguments: dict[str, Any] = {
            "enable_prefix_caching": setup.mode is Mode.PREFIX,
            "max_model_len": setup.shapes.context,
            "max_num_seqs": setup.shapes.slots,
        }
        if setup.chunks_prefill:
            arguments["max_num_batched_tokens"] = setup.shapes.chunk
        return arguments

    def room(self, setup: EngineSetup, prompt_length: int) -> int:
        if setup.mode is Mode.STATIC:
            fitting = (new for length, new, _ in setup.shapes.warmup if prompt_length <= length)
            return max(fitting, default=0)
        return setup.shapes.context - math.ceil(prompt_length / _BLOCK) * _BLOCK

    def import_environment(self) -> Mapping[str, str]:
        return {f"{self._prefix}DYNAMO_BACKEND": self.compiler, "TORCHDYNAMO_DISABLE": "0"}

    def modes_for(self, kind: Kind) -> Sequence[Mode]:
        return (Mode.STATIC,) if kind in ("embedding", "scoring") else super().modes_for(kind)

    def dtypes_for(self, kind: Kind, float32_weights: bool) -> Sequence[Dtype]:
        """2.x loads embedding models in float16 on every backend."""
        return ("float16",) if kind == "embedding" and not self.legacy else self.dtypes

    def architectures(self, setup: EngineSetup) -> Collection[str] | None:
        if setup.kind != "decoder":
            return None
        if setup.recurrent:  # the plugin runs only the Granite 4 models without Mamba layers
            return ()
        return _DECODERS if self.legacy else (*_DECODERS, *_NEW_DECODERS)

    def modes_of(self, architecture: str) -> Collection[Mode] | None:
        """The plugin refuses images in static batching."""
        return set(Mode) - {Mode.STATIC} if architecture in _WITH_IMAGES else None

    def mode_that_ran(self, facts: EngineFacts) -> Mode | None:
        schedulers = {
            "StaticBatchingSpyreScheduler": Mode.STATIC,
            "PoolingSpyreScheduler": Mode.STATIC,
            "ContinuousBatchingSpyreScheduler": Mode.CONTINUOUS,
            "ChunkedPrefillSpyreScheduler": Mode.PREFIX if facts.prefix_caching else Mode.CHUNKED,
        }
        return schedulers.get(facts.scheduler.rpartition(".")[2])

    def encodings(self, log: str) -> int | None:
        return len(re.findall(r"mm_encoder_process\.py.* processing time", log)) or None

    def registered_shapes(
        self, setup: EngineSetup, model: str, config: Mapping[str, Any]
    ) -> Shapes | None:
        shapes = self._listing and registered.shapes_in(self._listing, model, config, setup)
        return shapes.but(chunk=_SERVER_DEFAULT_CHUNK[self.plugin]) if shapes else None

    @property
    def _listing(self) -> Path | None:
        """This is the path of the plugin's list of supported models."""
        if given := os.environ.get(f"{self._prefix}MODEL_CONFIG_FILE"):
            return Path(given)
        return (folder := package_folder(self.plugin)) and folder / "config" / "model_configs.yaml"

    def setup_that_ran(self, setup: EngineSetup, facts: EngineFacts) -> EngineSetup:
        """Recover the warm-up shape. vLLM has only its prompt length plus its new tokens."""
        ran = super().setup_that_ran(setup, facts)
        length = facts.context
        if setup.kind == "decoder":
            given = os.environ.get(self._prefix + _WARMUP_VARIABLES[0], str(_BLOCK))
            length = max(map(int, given.split(",")))
        warmup = [(length, max(facts.context - length, 1), facts.slots)]
        return replace(ran, shapes=ran.shapes.but(block=_BLOCK, warmup=warmup))

    def variable_values(
        self, setup: EngineSetup
    ) -> Mapping[str, Sequence[str | Mapping[str, str]]]:
        name = self._prefix + "PERF_METRIC_LOGGING_"
        logged = {f"{name}ENABLED": "1", f"{name}DIR": str(cache_folder("plugin-metrics"))}
        threads = {f"{self._prefix}UPDATE_THREAD_CONFIG": "1", f"{self._prefix}NUM_CPUS": "1"}
        return {
            f"{name}ENABLED": [logged],
            f"{self._prefix}UPDATE_THREAD_CONFIG": [threads],
            f"{self._prefix}MAX_LOAD_PROCESSES": ["1"],
            f"{self._prefix}GLOO_TIMEOUT_MINUTES": ["30"],
            f"{self._prefix}CPU_MM_DTYPE": ["float32"],
        }

    def tight_shapes(self, setup: EngineSetup) -> Mapping[str, Shapes]:
        """Return shapes with a pool, or a volume, so small that a full batch exceeds it."""
        if setup.mode is Mode.STATIC:
            return {}
        small_volume = Shapes(volume=12 * _BLOCK)
        # With chunks, the plugin wants a pool that holds the whole volume.
        small_pool = Shapes(pool=12) if setup.mode is Mode.CONTINUOUS else small_volume.but(pool=16)
        return {"pool": small_pool, "volume": small_volume}

    def pads_by_blocks(self, setup: EngineSetup) -> bool:
        return setup.chunks_prefill

    def switches(self, setup: EngineSetup) -> Mapping[str, Mapping[str, str]]:
        if setup.multimodal and setup.tensor_parallel > 1:
            by_workers = {f"{self._prefix}ASYNC_MM_ENCODER": "0"}
            return {} if self.legacy else {"workers_encode": by_workers}
        if not setup.chunks_prefill:
            return {}
        switches = {"no_interleaving": {f"{self._prefix}CP_INTERLEAVE_STEPS": "0"}}
        if not self.legacy:
            switches["no_pausing"] = {f"{self._prefix}PAUSING_ENABLED": "0"}
        return switches

    def shape_problem(self, setup: EngineSetup) -> str | None:
        shapes = setup.shapes
        if shapes.block != _BLOCK:
            return f"Spyre's block is {_BLOCK} tokens, not {shapes.block}"
        lengths = {"context": shapes.context, "chunk": shapes.chunk}
        if setup.mode is Mode.STATIC:
            lengths = {f"warmup[{i}][0]": prompt for i, (prompt, _, _) in enumerate(shapes.warmup)}
        for name, length in lengths.items():
            if length % _BLOCK:
                return f"{name} is {length}, and must be a multiple of {_BLOCK}"
        return None


class OnCpu(Spyre):
    """A backend of the plugin that opens no device, so that its engines can be forked."""

    forks_engines = True
    preload = (  # FMS is IBM's Foundation Model Stack, the plugin's model code
        "fms.models",
        "fms.models.hf",
        "fms.utils.spyre.paged",
        "transformers.models.mistral3.configuration_mistral3",
    )

    def __init__(self) -> None:
        super().__init__()
        self.speedups = ["TORCHDYNAMO_DISABLE", *(self._prefix + name for name in _SPEEDUPS)]

    def device_count(self) -> int:
        return ranks_on_cpu()

    def import_environment(self) -> Mapping[str, str]:
        variables = {self._prefix + name: value for name, value in _SPEEDUPS.items()}
        chosen = {name: os.environ.get(name, value) for name, value in variables.items()}
        return {**super().import_environment(), **chosen}


class Eager(OnCpu):
    """The CPU stand-in for a Spyre card. It computes in float32 whatever dtype vLLM reports."""

    compiler = "eager"
    rehearsed_by = "rehearsal"  # that backend runs the card's code path on CPU

    def import_environment(self) -> Mapping[str, str]:
        # The model is not compiled here. Dynamo would only trace vLLM's count of logprob ranks,
        # at a second for each engine.
        tracing = {"TORCHDYNAMO_DISABLE": os.environ.get("TORCHDYNAMO_DISABLE", "1")}
        return {**super().import_environment(), **tracing}

    def precision(self, setup: EngineSetup) -> Precision:
        """The plugin encodes images in float16 even here."""
        return "float16" if setup.multimodal else setup.dtype


class Inductor(OnCpu):
    """The plugin on CPU, compiled by torch."""

    compiler = "inductor"
    dtypes: Sequence[Dtype] = ("float16",)
    runs_by_default = False
    start_timeout = 1800.0
    step_timeout = 900.0

    def dtypes_for(self, kind: Kind, float32_weights: bool) -> Sequence[Dtype]:
        """1.x casts only a decoder's bfloat16 weights to float16, and leaves float32 ones alone."""
        return (
            ("float32",) if self.legacy and kind == "decoder" and float32_weights else self.dtypes
        )
