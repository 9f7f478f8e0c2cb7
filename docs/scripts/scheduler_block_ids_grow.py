"""`scheduler-block-ids-grow`.

vLLM 0.18.0, every mode. Its scheduler has such a list too, and empties it only for models whose
cache must be zeroed.
"""

from start import start

ask = start("chunked")
for _ in range(20):
    ask({"max_tokens": 1})
scheduler = ask.llm.llm_engine.engine_core.engine_core.scheduler
(manager,) = scheduler.kv_cache_manager.coordinator.single_type_managers
assert len(manager.new_block_ids) < 10, len(manager.new_block_ids)
