"""`offline-metrics-dropped`.

vLLM 0.18.0, prefix. The offline engine records no metrics for a step that gives no token, so a
prompt of several chunks is missing from the cache's counters. The server counts it.
"""

from start import start

llm = start("prefix", disable_log_stats=False).llm
llm.generate([[100] * 190])
(queries,) = (m.value for m in llm.get_metrics() if m.name == "vllm:prefix_cache_queries")
assert queries == 190, queries
