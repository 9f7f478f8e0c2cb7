"""`pool-rounded-down`.

sendnn-inference 2.6.3. The worker rounds `num_gpu_blocks_override` down to a multiple of
`max_num_seqs`, and the scheduler does not. The engine dies when it reaches the missing blocks.
"""

import os

from start import start
from vllm import SamplingParams

os.environ["VLLM_DT_MAX_BATCH_TKV_LIMIT"] = "384"
llm = start("chunked", num_gpu_blocks_override=11).llm
prompts = [list(range(first, first + 170)) for first in (1000, 2000, 3000)]
llm.generate(prompts, SamplingParams(max_tokens=20, ignore_eos=True))
