"""`prompt-past-the-pool`.

vllm-spyre 1.10.0, chunked and prefix. A prompt takes all its blocks with its first chunk, but only
its last chunk waits for the volume limit. So a pool that holds the whole volume can still run out,
which ends the engine. Where the pool has a size, random workloads keep each batch within it.
"""

import os

from start import start
from vllm import SamplingParams

os.environ["VLLM_DT_MAX_BATCH_TKV_LIMIT"] = "384"
llm = start("chunked", num_gpu_blocks_override=8).llm
prompts = [list(range(first, first + 170)) for first in (1000, 2000, 3000)]
llm.generate(prompts, SamplingParams(max_tokens=20, ignore_eos=True))
