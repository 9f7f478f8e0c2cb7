"""Control calls and pipelines on the Spyre plugins. The argument is the entry's id.

- `sleep-leaves-it-paused` (both): vLLM pauses its scheduler before it finds that the worker has no
  such method. The call raises, and no request is served until `wake_up`.
- `profile-takes-no-prefix` (vllm-spyre 1.10.0): vLLM passes one argument more than the worker takes.
- `reset-misses-the-runner` (vllm-spyre 1.10.0): the cache is the model runner's own, and only the
  scheduler's is reset.
- `pipeline-not-refused` (both): the plugin takes the stages for shards, so each has every layer. A
  second argument is the folder `tiny-llama-r2` of the kit's cache.
"""

import contextlib
import sys
import tempfile

from start import start


def weights(worker):
    return [name for name, _ in worker.model_runner.model.named_parameters()]


if __name__ == "__main__":
    entry = sys.argv[1]
    if entry == "sleep-leaves-it-paused":
        llm = start("chunked").llm
        with contextlib.suppress(NotImplementedError):
            llm.sleep()
            llm.wake_up()
        assert not llm.llm_engine.is_sleeping()
    elif entry == "profile-takes-no-prefix":
        profiler = {"profiler": "torch", "torch_profiler_dir": tempfile.mkdtemp()}
        start("chunked", profiler_config=profiler).llm.start_profile()
    elif entry == "reset-misses-the-runner":
        llm = start("prefix").llm
        llm.generate([[100] * 190])
        assert llm.reset_prefix_cache()
        llm.generate([[100] * 190])
        hits = llm.llm_engine.engine_core.engine_core.scheduler.prefix_cache_stats.hits
        assert hits == 0, hits
    else:
        llm = start("chunked", sys.argv[2], pipeline_parallel_size=2, port=29517).llm
        first, second = llm.collective_rpc(weights)
        llm.llm_engine.engine_core.shutdown()
        assert first != second, "both stages hold the same layers"
