"""`qwen3-rope-theta`, `llama3-rope-scaling`, `bigcode-token-zero`.

The plugin builds its models with FMS, which reads three of them wrongly. The script's argument is a
folder of the zoo, from `models/` in the kit's cache.

- `qwen3-rope-theta` (sendnn-inference 2.6.3; `tiny-qwen3-r1`): `rope_theta` is passed under another
  name, so 1,000,000 is used.
- `llama3-rope-scaling` (sendnn-inference 2.6.3; `tiny-llama3-r1`): `rope_scaling` is looked for
  where transformers 5 does not keep it.
- `bigcode-token-zero` (Both; `tiny-gpt-bigcode-r1`): Token 0 is taken for padding, and gets no
  position.
"""

import sys

from start import start

llm = start("chunked", sys.argv[1]).llm

import torch
from transformers import AutoModelForCausalLM
from vllm import SamplingParams

prompt = [*range(40, 100), 0, 70]
params = SamplingParams(temperature=0, max_tokens=1, logprobs=5)
(result,) = llm.generate({"prompt_token_ids": prompt}, params)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
right = model(torch.tensor([prompt])).logits[0, -1].log_softmax(0).tolist()
error = max(abs(x.logprob - right[token]) for token, x in result.outputs[0].logprobs[0].items())
assert error < 1e-3, error
