"""`volume-by-the-shorter`.

vllm-spyre 1.10.0, chunked and prefix. Padding makes a batch as long as the sequence that reaches
furthest into its last block, and the scheduler counts the one that reaches least far. So batch
times length can exceed a limit that does not fall on a block's edge.
"""

import os

from start import start
from vllm import SamplingParams

os.environ["VLLM_DT_MAX_BATCH_TKV_LIMIT"] = "300"
engine = start("chunked").llm.llm_engine
scheduler = engine.engine_core.engine_core.scheduler
for name, length in (("long", 129), ("short", 57)):
    prompt = {"prompt_token_ids": list(range(1000, 1000 + length))}
    engine.add_request(name, prompt, SamplingParams(max_tokens=6, ignore_eos=True))
while engine.has_unfinished_requests():
    decoded = len(engine.step())
    assert decoded * scheduler.tkv <= 300, (decoded, scheduler.tkv)
