"""In vLLM 0.32.0, by architecture.

The sweep finds these in `vllm-current`. The script takes the model's folder, `type-TYPE-*` in the
cache.

- `norm-epsilon-fixed` (`gpt_oss`, `olmoe`): The norms do not read `rms_norm_eps`.
- `window-one-wider` (`cohere2`, `cohere2_moe`): vLLM adds 1 to `sliding_window` on purpose, and
  transformers does not. One of the two is wrong.
- `activation-in-bfloat16` (`apertus`): The parameters of xIELU are bfloat16, which shows in
  float32.
- `rotary-by-head` (`lfm2`, `lfm2_moe`, `deepseek_v2`, `glm4_moe_lite`): These pass the query as
  tokens by heads by size, and the CPU's kernel is right only if the heads are flat.
- `router-bias-dropped` (`ernie4_5_moe`): Without groups, the CPU's router takes the top of the
  softmax and no correction bias.
- `router-without-sigmoid` (`laguna`, `minimax_m2`): The same path asserts that the scores are a
  softmax.
- `mamba-state-inside-a-step` (`granitemoehybrid`, and others with Mamba 2): To cache a state at a
  block's edge, the layer asks its scan for the states on the way. The CPU's scan gives only the
  last.
- `first-mamba-has-no-kernel` (`falcon_mamba`, `jamba`): Their scan exists only for GPUs, and
  nothing refuses them at the start.
- `per-layer-embeddings-dropped` (`gemma3n_text`): Only the class for images passes
  `per_layer_inputs`. Their projection is not scaled either, which shows with a large
  `rms_norm_eps`.
- `kernel-search-meets-llvmlite` (`kimi_linear`): `register_kernels` reads the attributes of every
  loaded module, and one of llvmlite's has a `__dict__` that is none.
- `image-attention-causal` (`gemma3`): The tokens of an image should all see one another.

For these it takes a distinct copy, `distinct0-*` in the cache, whose `distinct.json` has the field.

- `attention-bias-misread`: Qwen3 has no bias on its output, Qwen3-Next reads `qkv_bias`, DeepSeek
  never has a bias, and gpt-oss always has one, which then stays uninitialised.
- `granite-4-head-dim-dropped`: The head size is worked out, and the loader cuts the weights to fit.
- `rope-interleave-dropped` and `swiglu-alpha-dropped`: Neither field is read.
"""

import os
import sys

os.environ |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoProcessor
from vllm import LLM, SamplingParams

folder = sys.argv[1]
sizes = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 256, "block_size": 32}
cached = "kimi" not in folder
llm = LLM(folder, dtype="float32", enforce_eager=True, enable_prefix_caching=cached, **sizes)
ids = list(range(40, 173))
prompt, inputs = {"prompt_token_ids": ids}, {"input_ids": torch.tensor([ids])}
if "gemma3-" in folder:
    text, image = "<start_of_image>Hi", Image.radial_gradient("L").convert("RGB")
    prompt = {"prompt": text, "multi_modal_data": {"image": image}}
    inputs = AutoProcessor.from_pretrained(folder)(text=text, images=[image], return_tensors="pt")
(result,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1, logprobs=5))
model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="eager")
right = model(**inputs).logits[0, -1].log_softmax(-1)
errors = [abs(got.logprob - right[t].item()) for t, got in result.outputs[0].logprobs[0].items()]
assert max(errors) < 1e-3, errors
