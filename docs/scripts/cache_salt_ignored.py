"""`cache-salt-ignored`.

vllm-spyre 1.10.0, prefix. A request hits the blocks of one with another `cache_salt`.
"""

from start import start
from vllm import SamplingParams

llm = start("prefix").llm
for salt in ("mine", "yours"):
    llm.generate([{"prompt_token_ids": [100] * 190, "cache_salt": salt}], SamplingParams())
hits = llm.llm_engine.engine_core.engine_core.scheduler.prefix_cache_stats.hits
assert hits == 0, hits
