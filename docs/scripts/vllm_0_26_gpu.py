"""In vLLM 0.26.0, on an H100.

The arguments are the entry's id and the model's folder, which is `tiny-llama-r2` unless the entry
names another. A third argument may give more arguments of `LLM`, as JSON.

- `window-in-a-graph` (`tiny-mistral-r1`): It goes away with piecewise graphs. The likely cause is
  that a full graph is captured for the longest sequence, and a step is scheduled for its own.
- `mamba-table-too-wide` (`type-granitemoehybrid-*`): The table of blocks is padded to a multiple of
  128 // `block_size` columns, and the buffer that a graph reads it from is not.
- `one-token-prompt-in-a-graph` (the same folder): The step has the shape of a decode step, so it
  replays that graph, while its metadata is that of a prefill.
- `allowed-ids-not-swapped` (the same folder): `swap_states` swaps two views of one tensor, which
  copies one row over the other. The source of 0.32 has a fix.
- `temperature-in-16-bits`: The logits are divided in place, in the model's dtype, where close ones
  become ties. The source of 0.28 copies them to float32 first.
- `tokens-past-a-stop-string`: The detokenizer keeps every token of the step. The source of 0.32
  drops those after the stop string.
- `kernels-compile-late`: vLLM's own monitor warns of these kernels too.
- `norm-epsilon-fixed` (`type-gpt_oss-*`): The norms do not read `rms_norm_eps`.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

entry, folder, *more = sys.argv[1:]
kernels = tempfile.TemporaryDirectory()
os.environ |= {"TRITON_CACHE_DIR": kernels.name} if entry == "kernels-compile-late" else {}
os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
import torch
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams

settings = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 128}
settings |= {"dtype": "bfloat16", "enable_prefix_caching": True, "block_size": 16}
settings |= {"gpu_memory_utilization": 0.1, "kv_cache_memory_bytes": 2**28}
ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
settings |= {
    "one-token-prompt-in-a-graph": {"enable_prefix_caching": False},
    "allowed-ids-not-swapped": {"enable_prefix_caching": False, "long_prefill_token_threshold": 32},
    "tokens-past-a-stop-string": {"speculative_config": ngram},
}.get(entry, {})
llm = LLM(folder, **settings | json.loads(more[0] if more else "{}"))
prompt, letters = list(range(40, 41 if "one-token" in entry else 60)), [97, 98, 99, 100]


def params(**given):
    return SamplingParams(**{"temperature": 0, "max_tokens": 8, "ignore_eos": True} | given)


def answer(ids, **given):
    return llm.generate([ids], params(**given), use_tqdm=False)[0].outputs[0]


if entry == "allowed-ids-not-swapped":  # the short request moves ahead as it begins to decode
    _, short = llm.generate([prompt * 10, prompt], [params(), params(allowed_token_ids=letters)])
    assert set(short.outputs[0].token_ids) <= set(letters), short.outputs[0].token_ids
elif entry == "temperature-in-16-bits":
    for seed in range(40):
        got = answer(prompt, temperature=0.7, top_k=2, logprobs=3, max_tokens=200, seed=seed)
        for token, top in zip(got.token_ids, got.logprobs, strict=True):
            assert sum(other.logprob > top[token].logprob for other in top.values()) < 2, top
elif entry == "tokens-past-a-stop-string":
    got = answer([97] * 20, allowed_token_ids=[97], stop="aa")
    assert len(got.token_ids) == 2, got.token_ids
elif entry == "kernels-compile-late":
    at_the_start = set(Path(kernels.name).glob("*/*.cubin"))
    answer(prompt, logprobs=5, temperature=0.7, min_p=0.1, repetition_penalty=1.2)
    late = set(Path(kernels.name).glob("*/*.cubin")) - at_the_start
    assert not late, [path.stem for path in late]
else:
    got = answer(prompt, logprobs=5)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    ids = torch.tensor([[*prompt, *got.token_ids]]).clamp(max=model.config.vocab_size - 1)
    right = model(ids, use_cache=False).logits[0, len(prompt) - 1 :].log_softmax(-1).tolist()
    errors = [
        round(max(abs(value.logprob - row[token]) for token, value in top.items()), 3)
        for top, row in zip(got.logprobs, right, strict=False)
    ]
    print("largest error at each token:", errors)
    assert all(error < 0.5 for error in errors), errors
