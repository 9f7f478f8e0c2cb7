"""With vLLM 0.18 to 0.32. The argument is a model, such as `tiny-llama-r2` in the kit's cache.

- `shutdown-logs-a-dead-engine`: A server shuts its engine down in another thread. That thread first
  closes the engine's client, which wakes the task that reads the outputs with an `EngineDeadError`,
  and only then cancels that task. If the thread loses the processor in between, as it does on a busy
  machine, a healthy shutdown logs a traceback. This script pauses the thread there.
"""

import asyncio
import logging
import os
import sys
import time

os.environ |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
os.environ |= {"VLLM_SPYRE_DYNAMO_BACKEND": "eager", "SENDNN_INFERENCE_DYNAMO_BACKEND": "eager"}


async def main(model):
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine import async_llm

    sizes = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 256}
    arguments = AsyncEngineArgs(model, dtype="float32", enforce_eager=True, **sizes)
    engine = async_llm.AsyncLLM.from_engine_args(arguments)
    async for _ in engine.generate("Hello", SamplingParams(max_tokens=2), "0"):
        pass

    tracebacks, cancel = [], async_llm.cancel_task_threadsafe
    listener = logging.Handler()
    listener.emit = lambda record: record.exc_info and tracebacks.append(record.exc_info[1])
    async_llm.logger.addHandler(listener)
    async_llm.cancel_task_threadsafe = lambda task: (time.sleep(0.2), cancel(task))
    await asyncio.get_running_loop().run_in_executor(None, engine.shutdown)
    assert not tracebacks, tracebacks


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
