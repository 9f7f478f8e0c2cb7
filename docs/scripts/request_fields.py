"""Fields of a request that the plugin accepts and ignores. The argument is the entry's id.

- `thinking-budget-ignored` (sendnn-inference 2.6.3): The plugin's sampler has no thinking budget,
  so budgets of 0 and 3 give the same tokens as none.
- `listed-ids-ignored` (sendnn-inference 2.6.3): The sampler is not told of `logprob_token_ids`, and
  returns as many of the likeliest tokens.
- `cache-read-not-skipped` (vllm-spyre 1.10.0): The runner has a prefix cache of its own, which
  knows nothing of `skip_reading_prefix_cache`.
"""

import sys

from start import start
from vllm import SamplingParams

if sys.argv[1] == "thinking-budget-ignored":
    tags = {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}
    params = SamplingParams(temperature=0, max_tokens=12, thinking_token_budget=3)
    (result,) = start("chunked", reasoning_config=tags).llm.generate("One, two.\n<think>", params)
    assert "</think>" in result.outputs[0].text, result.outputs[0].text
elif sys.argv[1] == "listed-ids-ignored":
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=2, logprob_token_ids=[70, 71])
    (result,) = start("chunked").llm.generate("One, two,", params)
    assert {70, 71} <= result.outputs[0].logprobs[0].keys(), result.outputs[0].logprobs
else:
    llm = start("prefix").llm
    for skips in (False, True):
        params = SamplingParams(max_tokens=1, skip_reading_prefix_cache=skips)
        llm.generate([{"prompt_token_ids": [100] * 190}], params)
    hits = llm.llm_engine.engine_core.engine_core.scheduler.prefix_cache_stats.hits
    assert hits == 0, hits
