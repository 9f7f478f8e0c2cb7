"""`next-turn-at-block-edge`.

vllm-spyre 1.10.0, prefix. The last token of an answer is never computed. If it fills a block, that
block is cached all the same, and the next turn reads keys that nobody wrote. Beam search meets this
whenever a beam fills a block with its likeliest token.
"""

import torch
from start import start
from transformers import AutoModelForCausalLM
from vllm import SamplingParams

llm, prompt = start("prefix").llm, list(range(1000, 1059))
(first,) = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=5, ignore_eos=True))
turn = [*prompt, *first.outputs[0].token_ids, 1059]
(second,) = llm.generate([turn], SamplingParams(temperature=0, max_tokens=1, logprobs=5))
model = AutoModelForCausalLM.from_pretrained(llm.model_config.model, dtype=torch.float32)
right = model(torch.tensor([turn])).logits[0, -1].log_softmax(-1)
errors = [abs(got.logprob - right[t].item()) for t, got in second.outputs[0].logprobs[0].items()]
assert max(errors) < 1e-3, errors
