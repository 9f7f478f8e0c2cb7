"""In vLLM 0.32.0, where two features meet.

On CPU, in the `vllm-current` stack. The argument is the folder `type-granitemoehybrid-*` in the
cache.

- `mamba-with-drafts`: With n-gram speculation, a model with Mamba 2 layers has wrong logprobs from its
  second token on, and later NaN.
"""

import os
import sys

os.environ |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
import torch
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams

folder = sys.argv[1]
llm = LLM(
    folder,
    dtype="float32",
    enforce_eager=True,
    enable_prefix_caching=False,
    max_model_len=512,
    max_num_seqs=4,
    speculative_config={"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3},
)
prompt = [40, 41, 42] * 4
params = SamplingParams(temperature=0, max_tokens=8, logprobs=0, allowed_token_ids=prompt[:3])
(answer,) = llm.generate({"prompt_token_ids": prompt}, params)[0].outputs
model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
right = (
    model(torch.tensor([[*prompt, *answer.token_ids]])).logits[0, len(prompt) - 1 :].log_softmax(-1)
)
errors = [
    abs(step[token].logprob - row[token].item())
    for token, step, row in zip(answer.token_ids, answer.logprobs, right, strict=False)
]
assert all(error < 1e-3 for error in errors), errors
