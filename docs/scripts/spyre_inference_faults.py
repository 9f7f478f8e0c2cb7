"""In spyre-inference at 4744aed, and in the vLLM 0.27.1 under it.

The arguments are the entry's id and a model. On a card the script needs nothing else. Without one,
put the kit's folder `_backends/stand_in` on `PYTHONPATH`. Each entry names a public model that should
have the fault, and then the kit's model on which the script has run.

- `seed-across-chunks` (any decoder, `tiny-llama`): The runner's device is the CPU. After a chunk that
  gives no token it winds the request's generator back, which a CPU generator cannot do.
- `each-length-compiles` (any decoder, `tiny-llama`): Graphs have static shapes, and steps are not padded.
- `logprobs-compile-late` (any decoder, `tiny-llama`): Warm-up asks for no logprobs.
- `transformers-backend-needs-rope` (bigcode/gpt_bigcode-santacoder, `tiny-gpt-bigcode`): `_patch_rope`
  takes every model to have a `rotary_emb`.
- `transformers-backend-has-one-rope` (google/gemma-3-1b-it, `tiny-gemma3-head256`): The model passes
  its RoPE the kind of layer, which the plugin's replacement does not take.
- `padding-crashes-on-qk-norms` (a Qwen3 with heads of 64, `tiny-qwen3`): `reject_padded_qk_norm` runs
  after the weights have loaded, and the norms' weights do not fit the padded heads.
- `padding-misses-granite-4` (ibm-granite/granite-4.0-micro, `tiny-granitemoehybrid`): vLLM sizes this
  model's `o_proj` by `hidden_size`, and not by its heads.
- `padding-misses-mistrals-names` (a model with `params.json` and heads of under 128, the layout
  `mistral_alone`): `_pad_weight` knows `q_proj`, and not `wq`.
- `reload-misses-the-padding` (HuggingFaceTB/SmolLM2-135M, `tiny-llama`): Only the first loader pads.
- `bert-pooler-stays-on-the-card` (cross-encoder/ms-marco-MiniLM-L6-v2, `tiny-narrow-scoring`):
  `pooler.to("cpu")` does not reach BERT's `pooler.dense`, since a plain dict holds it.
- `scheduler-raises-on-import` (any): The body of the class is a `raise`.
- `allowed-ids-left-behind` (any decoder, `tiny-llama`): vLLM's `condense` copies a row of the mask, and
  does not clear the row that it came from.
- `granite-logits-not-scaled` (any Granite 3, `tiny-granite`): vLLM's transformers backend reads only
  `logit_scale`. Greedy tokens stay right, and logprobs and sampling do not.
- `transformers-backend-drops-the-final-cap` (any Gemma 2, `tiny-gemma2`): That backend does not read
  `final_logit_softcapping`.
"""

import importlib
import os
import sys

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_KVCACHE_SPACE": "1"}
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
import torch
import transformers
from vllm import LLM, SamplingParams

entry, model = sys.argv[1:]
if entry == "scheduler-raises-on-import":
    importlib.import_module("spyre_inference.v1.core.scheduler")

prompt = list(range(40, 60))
if entry.endswith(("not-scaled", "final-cap")):  # The backend will change transformers' classes.
    own = transformers.AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    logits = own(torch.tensor([prompt])).logits

settings = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 64}
if entry == "bert-pooler-stays-on-the-card":
    settings["max_num_batched_tokens"] = 256
if entry.startswith(("granite-logits", "transformers-backend")):
    settings["model_impl"] = "transformers"
llm = LLM(
    model, enforce_eager=entry != "each-length-compiles", **settings
)  # some faults end it here


def greedy(max_tokens=4, **given):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **given)


if entry == "seed-across-chunks":
    llm.generate([prompt * 5], SamplingParams(temperature=1, seed=1))
elif entry in ("each-length-compiles", "logprobs-compile-late"):
    logprobs = 1 if "logprobs" in entry else None
    if logprobs:
        llm.generate([prompt[::-1]], greedy())  # This compiles the model for these lengths.
    graphs = torch._dynamo.utils.counters["stats"]  # noqa: SLF001
    before = graphs["unique_graphs"]
    llm.generate([prompt], greedy(logprobs=logprobs))
    assert graphs["unique_graphs"] == before, f"{graphs['unique_graphs'] - before} more graphs"
elif entry == "reload-misses-the-padding":
    llm.collective_rpc("reload_weights")
elif entry == "bert-pooler-stays-on-the-card":
    llm.score("A question?", "An answer.")
elif entry == "allowed-ids-left-behind":
    alone = llm.generate([prompt], greedy())[0].outputs[0].token_ids
    engine = llm.llm_engine
    engine.add_request("leaves", prompt, greedy(1))
    engine.add_request("moves", prompt, greedy(20, allowed_token_ids=[7]))
    for _ in range(3):
        engine.step()
    engine.add_request("joins", prompt, greedy())
    answers = {}
    while engine.has_unfinished_requests():
        answers |= {result.request_id: result.outputs[0].token_ids for result in engine.step()}
    assert answers["joins"] == alone, (answers["joins"], alone)
elif entry in ("granite-logits-not-scaled", "transformers-backend-drops-the-final-cap"):
    (result,) = llm.generate([prompt], greedy(1, logprobs=0))
    ((token, got),) = result.outputs[0].logprobs[0].items()
    expected = logits[0, -1].float().log_softmax(-1)[token].item()
    assert abs(got.logprob - expected) < 0.1, (got.logprob, expected)
