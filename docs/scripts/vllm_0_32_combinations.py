"""In vLLM 0.32.0, where speculation meets something else.

On CPU, in the `vllm-current` stack. The arguments are an id, and the model's folder in the cache.

- `mamba-with-drafts`, with `type-granitemoehybrid-*`: A model with Mamba 2 layers has wrong logprobs
  from its second token on, and later NaN.
- `gated-delta-with-drafts`, with `type-qwen3_next-*`: On a CPU without AMX, Qwen3-Next's logprobs are
  off by up to 8 in decode. Without speculation, bfloat16 puts them off by less than 0.4.
- `drafts-with-a-connector`, with `type-gpt_oss-*`: With a KV connector, gpt-oss has wrong logprobs from
  its second token on. It is right with only the connector, and with only speculation.
- `state-copy-needs-triton`, with `type-qwen3_next-*`: With prefix caching, the engine calls a Triton
  kernel that has no counterpart on CPU, and dies.
"""

import os
import sys
import tempfile

os.environ |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
import torch
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams

failure, folder = sys.argv[1:]
connector = {
    "kv_connector": "ExampleConnector",
    "kv_role": "kv_consumer",
    "kv_connector_extra_config": {"shared_storage_path": tempfile.mkdtemp()},
}
options = {
    "mamba-with-drafts": {"dtype": "float32", "enable_prefix_caching": False},
    "gated-delta-with-drafts": {"dtype": "bfloat16", "enable_prefix_caching": False},
    "drafts-with-a-connector": {"dtype": "float32", "kv_transfer_config": connector},
    "state-copy-needs-triton": {"dtype": "bfloat16", "enable_prefix_caching": True},
}[failure]
llm = LLM(
    folder,
    enforce_eager=True,
    max_model_len=2048,
    max_num_seqs=4,
    speculative_config={"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3},
    **options,
)
prompt = [40, 41, 42] * 50
params = SamplingParams(temperature=0, max_tokens=8, logprobs=0, allowed_token_ids=prompt[:3])
(answer,) = llm.generate({"prompt_token_ids": prompt}, params)[0].outputs
# vLLM's gpt-oss has a fixed epsilon, which is another known failure.
changes = {"rms_norm_eps": 1e-5} if failure == "drafts-with-a-connector" else {}
model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", **changes)
right = (
    model(torch.tensor([[*prompt, *answer.token_ids]])).logits[0, len(prompt) - 1 :].log_softmax(-1)
)
errors = [
    abs(step[token].logprob - row[token].item())
    for token, step, row in zip(answer.token_ids, answer.logprobs, right, strict=False)
]
limit = 1e-3 if options["dtype"] == "float32" else 1
assert all(error < limit for error in errors), errors
