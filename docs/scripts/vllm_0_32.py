"""In vLLM 0.32.0.

On CPU, in the `vllm-current` stack. The arguments are the entry's id, the folder `tiny-llama-r2`,
and an adapter's folder as above. For EAGLE the last is the head, `variants/*-eagle-r1` in the
cache.

- `seed-across-chunks`: After a chunk that gives no token, the runner winds the request's generator
  back, which a CPU generator cannot do.
- `no-adapter-gets-the-last`: "No adapter" is slot -1, which the CPU's operators read as the last
  slot. With spare slots that one is empty. The source of 0.33 has a fix.
- `lora-prompt-logprobs`: The head's adapter indices are those of the sampled rows, and not of the
  prompt's.
- `min-tokens-after-a-draft`: For the token after a draft that was accepted whole, stop tokens are
  masked as if there had been no draft.
- `top-k-without-a-draft`: The cut-off is applied to the drafts' logits even when there are none.
- `eagle-at-chunk-ends`: `prepare_next_token_ids_padded` takes the prompt's last token for the one
  after a chunk. The answer stays right, and other drafts are accepted.
- `listed-ids-spoil-neighbours`: The listed ids replace the likeliest tokens of the whole batch.
- `listed-ids-ranked-by-place`: They are then numbered as the likeliest tokens would be.
- `budget-late-after-a-long-tag`: The start of the reasoning is taken to be the tag's last token, and
  the tag's length is then added to it.

The last three also show in vLLM 0.27.1, on the stack `spyre-inference`.
"""

import os
import sys

os.environ |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

entry, model, folder = sys.argv[1:]
adapter, prompt = LoRARequest("mine", 1, folder), list(range(40, 60))
settings = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 64}
if "draft" in entry:
    itself = {"method": "draft_model", "model": model, "num_speculative_tokens": 3}
    settings["speculative_config"] = itself
elif "eagle" in entry:
    head = {"method": "eagle", "model": folder, "num_speculative_tokens": 3}
    settings |= {"speculative_config": head, "enable_prefix_caching": False}
elif "budget" in entry:
    tags = {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}
    settings["reasoning_config"] = tags
else:
    settings["enable_lora"] = True
llm = LLM(model, dtype="float32", enforce_eager=True, **settings)


def first(prompts, adapters=None, **given):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 8} | given)
    return llm.generate(prompts, params, lora_request=adapters)[0].outputs[0].token_ids


if entry == "seed-across-chunks":
    first([prompt * 5], temperature=1, seed=1)
elif entry == "no-adapter-gets-the-last":
    assert first([prompt, prompt], [None, adapter]) == first([prompt])
elif entry == "lora-prompt-logprobs":
    first([prompt, prompt], [adapter, adapter], prompt_logprobs=1)
elif "listed-ids" in entry:
    both = [SamplingParams(max_tokens=1, logprob_token_ids=[70, 9]), SamplingParams(logprobs=2)]
    listed, other = (r.outputs[0].logprobs[0] for r in llm.generate([prompt, prompt], both))
    if "neighbours" in entry:
        assert all(each.logprob > float("-inf") for each in other.values()), other
    else:
        (best,) = llm.generate([prompt], SamplingParams(max_tokens=1, logprobs=2))
        assert listed[70].rank > 2 or 70 in best.outputs[0].logprobs[0], listed
elif "budget" in entry:
    params = SamplingParams(temperature=0, max_tokens=12, thinking_token_budget=4)
    text = llm.generate("<think>ab", params)[0].outputs[0].text
    assert "</think>" in text, text
elif entry == "top-k-without-a-draft":
    first([prompt], temperature=1, top_k=2)
elif "eagle" in entry:
    engine, drafts = llm.llm_engine, []
    for before in (1, 44):  # the second leaves room for only a part of the next prompt
        engine.add_request(f"a{before}", [7] * before, SamplingParams(max_tokens=1))
        engine.add_request(f"b{before}", prompt * 2, SamplingParams(temperature=0, max_tokens=60))
        drafts.append({})
        while engine.has_unfinished_requests():
            engine.step()
            for request in engine.engine_core.engine_core.scheduler.running:
                if request.num_output_tokens:
                    drafts[-1][request.num_output_tokens] = list(request.spec_token_ids)
    assert drafts[0] == drafts[1]
else:
    plain = first([prompt])
    assert first([prompt], min_tokens=4, stop_token_ids=[plain[4]]) == plain[:5]
