"""IBM's spyre-inference runs vLLM's own models and scheduler on a card, through torch-spyre.

When that plugin is installed, `native` is its backend for cards, and `rehearsal` runs it with no card.
A default run takes `native` if the machine has a card, and `rehearsal` if not.
[Test spyre-inference](../how-to/spyre-inference.md) says what each of them can show.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from vllm_spyre_tests._backends import cards
from vllm_spyre_tests._backends.core import EngineSetup
from vllm_spyre_tests._backends.on_cards import OnCards, WithoutCards
from vllm_spyre_tests._base.packages import installed_version
from vllm_spyre_tests._base.terms import Capability, Kind, Mode, Shapes
from vllm_spyre_tests._models import by_type

PLUGIN = "spyre-inference"
_BLOCK = 64
_DECODERS = (
    *("llama", "granite", "granitemoehybrid", "mistral", "qwen2", "qwen3"),
    *("gemma", "gemma2", "gemma3_text", "gpt_bigcode", "bloom"),
)
"""The plugin lists no architectures. These have only layers that it has code for."""
_STEP_LIMIT = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"
_WITH_HF_ADAPTERS = {"model_impl": "transformers"}


class SpyreInference(OnCards):
    """The plugin on cards."""

    plugin = PLUGIN
    configuration = Path(__file__).with_suffix(".toml")
    swapped = ("float32", "bfloat16")
    shapes = Shapes(block=_BLOCK, chunk=_BLOCK, context=8 * _BLOCK)
    """The plugin compiles for each number of tokens in a step, which a small chunk keeps few."""
    capabilities: Collection[Capability] = (
        *(Capability.POOLING, Capability.PREEMPTION, Capability.SEEDS, Capability.RAW_LOGPROBS),
        *(Capability.STRUCTURED_OUTPUT, Capability.PROMPT_LOGPROBS),
    )
    whole_blocks = False
    fits_itself = True
    compiles_each_length = True
    max_starts = 10
    step_timeout = 3600.0  # A step may compile several graphs.

    def architectures(self, setup: EngineSetup) -> Collection[str] | None:
        if setup.kind != "decoder":
            return None
        return () if setup.recurrent else _DECODERS

    def modes_for(self, kind: Kind) -> Sequence[Mode]:
        return self.modes if kind == "decoder" else (Mode.CONTINUOUS,)

    def environment(self, setup: EngineSetup) -> Mapping[str, str]:
        # vLLM would give up on a step after 300 s, before the kit does.
        seconds = os.environ.get(_STEP_LIMIT, str(2 * int(self.step_timeout)))
        return {**self.import_environment(), _STEP_LIMIT: seconds}

    def engine_args(self, setup: EngineSetup) -> Mapping[str, Any]:
        """The plugin sets float16 itself. If Gemma were given that dtype, vLLM would refuse it."""
        arguments = dict(super().engine_args(setup))
        if setup.dtype == "float16":
            del arguments["dtype"]
        return arguments

    def tight_shapes(self, setup: EngineSetup) -> Mapping[str, Shapes]:
        """Return shapes whose KV cache holds one whole context, and hardly more."""
        return {"pool": self.shapes.but(pool=self.shapes.context // _BLOCK + 2)}

    def fits_tight_shapes(self, architecture: str) -> bool:
        return not by_type.may_mix_kinds_of_attention(architecture)

    def own_flags(self, setup: EngineSetup) -> Mapping[str, Any]:
        has_adapters = setup.kind == "decoder" and installed_version("hf-adapters-spyre")
        return _WITH_HF_ADAPTERS if has_adapters else {}

    def variable_values(
        self, setup: EngineSetup
    ) -> Mapping[str, Sequence[str | Mapping[str, str]]]:
        return {"SPYRE_COMPILE_GRANULARITY": ["model"]}


class SpyreInferenceRehearsal(WithoutCards, SpyreInference):
    """The plugin on the stand-in for torch-spyre."""

    shapes = SpyreInference.shapes.but(chunk=2 * _BLOCK)
    costly_starts = False
    forks_engines = True
    max_starts = 24
    speedups = ("TORCHDYNAMO_DISABLE",)
    preload = (
        "torch_spyre.compiler",
        "vllm.v1.worker.gpu_worker",
        "vllm.v1.worker.cpu_model_runner",
        "vllm.model_executor.models.llama",
    )
    start_timeout, step_timeout, stop_timeout = 900.0, 180.0, 4.0

    def __init__(self) -> None:
        self.runs_by_default = bool(cards.why_none())

    def import_environment(self) -> Mapping[str, str]:
        unless_set = {"TORCHDYNAMO_DISABLE": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}
        chosen = {name: os.environ.get(name, value) for name, value in unless_set.items()}
        return {**super().import_environment(), **chosen}
