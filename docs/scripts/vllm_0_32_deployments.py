"""Deployments of vLLM 0.32.0 on CPU. The arguments are the entry's id and a folder of the kit's cache.

- `pipeline-without-buffers` (`tiny-llama-r2`): the buffers between stages are made in a warm-up run,
  which an eager engine with a given cache size leaves out.
- `experts-segfault` (`tiny-mixtral-r1`): with expert parallelism the workers die in their first step.
- `ranks-cannot-gather` (`tiny-mixtral-r1`): data-parallel ranks of a model with experts exchange
  their tokens by `all_gatherv`, which the CPU's communicator lacks.
- `connector-saves-one-chunk` (`tiny-llama-r2`): `ExampleConnector` saves a prompt's first step, under
  the name of the whole prompt.
- `connector-load-raises` (`tiny-llama-r2`): it reports no failed load, so the engine dies.
- `logprobs-compile-late` (`tiny-llama-r2`): the first request with logprobs compiles the count of
  ranks, even with `enforce_eager`.
"""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

os.environ |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
SIZES = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 64, "block_size": 32}
SETTINGS = {"dtype": "float32", "enforce_eager": True, "enable_prefix_caching": False, **SIZES}


async def ask_two_ranks(model):
    from vllm import AsyncEngineArgs, AsyncLLMEngine, SamplingParams

    engine = AsyncLLMEngine.from_engine_args(
        AsyncEngineArgs(model, data_parallel_size=2, **SETTINGS)
    )
    async for _ in engine.generate("Hello", SamplingParams(), "0"):
        pass
    engine.shutdown()


def main(entry, model):
    if entry == "ranks-cannot-gather":
        return asyncio.run(ask_two_ranks(model))
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from torch._dynamo.utils import counters
    from vllm import LLM, SamplingParams

    folder = tempfile.mkdtemp()
    connector = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"shared_storage_path": folder},
    }
    more = {
        "pipeline-without-buffers": {"pipeline_parallel_size": 2},
        "experts-segfault": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
        "logprobs-compile-late": {},
    }.get(entry, {"kv_transfer_config": connector})
    llm = LLM(model, **SETTINGS, **more)
    prompt = list(range(40, 173 if entry == "connector-saves-one-chunk" else 80))
    graphs = counters["stats"]["unique_graphs"]
    llm.generate([prompt], SamplingParams(logprobs=1 if "logprobs" in entry else None))
    assert counters["stats"]["unique_graphs"] == graphs
    if entry == "connector-load-raises":
        for path in Path(folder).rglob("*.safetensors"):
            os.truncate(path, 100)
    return llm.generate([prompt])


if __name__ == "__main__":
    main(*sys.argv[1:])
