"""`volume-forgets-the-next-block`.

vllm-spyre 1.10.0, chunked and prefix. The scheduler lets a short request in by the length that it
would reach by itself. When a long one beside it enters a new block, both are padded to that block,
which exceeds a limit of any size.
"""

import os

from start import start
from vllm import SamplingParams

os.environ["VLLM_DT_MAX_BATCH_TKV_LIMIT"] = "256"
engine = start("chunked").llm.llm_engine
scheduler = engine.engine_core.engine_core.scheduler
for name, length, tokens in (("long", 120, 40), ("short", 5, 20)):
    prompt = {"prompt_token_ids": list(range(1000, 1000 + length))}
    engine.add_request(name, prompt, SamplingParams(max_tokens=tokens, ignore_eos=True))
while engine.has_unfinished_requests():
    decoded = len(engine.step())
    assert decoded * scheduler.tkv <= 256, (decoded, scheduler.tkv)
