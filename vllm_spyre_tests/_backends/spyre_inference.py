"""IBM's spyre-inference runs vLLM's own models and scheduler on a card, through torch-spyre.

When that plugin is installed, `native` is its backend for cards, and `rehearsal` runs it with no
card. A default run takes `native` if the machine has a card, and `rehearsal` if not.

On `rehearsal`, a stand-in for torch-spyre adds the device `spyre` to torch. The plugin's branches
on `device.type` therefore run, and an operation that is given tensors on two devices fails. Every
operation on that device is computed on CPU, and its float16 results are rounded to DLFloat16, which
has 9 fraction bits and overflows above 8.6e9. Memory that was never written holds NaN.

The plugin compiles a graph for each number of tokens in a step. Tracing each would take about a
second, so the stand-in only logs the graphs that Dynamo would trace, and one engine of a default
run has Dynamo trace them all. To trace on every engine, set `TORCHDYNAMO_DISABLE=0`. A graph that
is compiled after warm-up fails a test only on that one engine.

The stand-in cannot show which operations and shapes the real compiler accepts, faults in the card's
kernels or in its layout of tensors, missing synchronisation, or speed.

On a card, every new length costs a compilation. So a default run has at most 10 starts, uses chunks
of 64 tokens, and runs only the tests marked `basic` and the workload of the covering array. A step
may take an hour, and the kit raises vLLM's own limit, `VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS`, above
that.
"""

# Numbers too small for DLFloat16 are not flushed to zero.

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from vllm_spyre_tests._backends import cards
from vllm_spyre_tests._backends.base import Promise
from vllm_spyre_tests._backends.core import EngineSetup
from vllm_spyre_tests._backends.on_cards import OnCards, WithoutCards
from vllm_spyre_tests._base.packages import installed_version
from vllm_spyre_tests._base.terms import Capability, Kind, Mode, Shapes
from vllm_spyre_tests._models import by_type, contents, locate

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

    def promises(self) -> Sequence[Promise]:
        folder = locate.fetch(locate.simplest_decoder(), None, None, weights=False)
        return [
            Promise(
                name=f"a block of {asked} tokens",
                files={"config.json": contents.config(folder)},
                engine_args={"block_size": asked},
                environment=self.import_environment(),
                sizes={"block": rounded},
            )
            for asked, rounded in ((16, _BLOCK), (_BLOCK + 16, 2 * _BLOCK))
        ]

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

    def start_problem(self, log: str) -> str | None:
        if "enforce_eager=False" in log and "torch compiled" not in log:
            return "warm-up handed no graph to the compiler, though the engine is not eager"
        return None
