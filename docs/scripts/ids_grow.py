"""`new-block-ids-grow`, `finished-ids-grow`.

Memory that grows with every request. In vllm-spyre 1.10.0, every mode but static, it is a list of
all blocks ever handed out. In sendnn-inference 2.6.3 it is a set of all ids that have ended.
"""

from start import start

ask = start("chunked")
for _ in range(20):
    ask({"max_tokens": 1})
executor = ask.llm.llm_engine.engine_core.engine_core.model_executor
runner = executor.driver_worker.worker.model_runner
held = getattr(runner, "_finished_encode_req_ids", None) or runner.kv_cache_manager.new_block_ids
assert len(held) < 10, len(held)
