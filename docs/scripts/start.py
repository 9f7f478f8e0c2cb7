"""What the Spyre plugins' scripts share. For sendnn-inference the mode is "chunked" or "prefix"."""

import os


def start(mode, model="HuggingFaceTB/SmolLM2-135M-Instruct", port=0, **engine_args):
    for prefix in ("VLLM_SPYRE_", "SENDNN_INFERENCE_"):
        os.environ.setdefault(prefix + "DYNAMO_BACKEND", "eager")
    os.environ |= {
        "VLLM_SPYRE_USE_CB": str(int(mode != "static")),
        "VLLM_SPYRE_USE_CHUNKED_PREFILL": str(int(mode in ("chunked", "prefix"))),
        "VLLM_SPYRE_WARMUP_BATCH_SIZES": "4",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    from vllm import LLM, SamplingParams

    sizes = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 128}
    llm = LLM(
        model,
        enable_prefix_caching=mode == "prefix",
        **({} if mode == "static" else sizes),
        **engine_args,
    )

    def ask(*settings):
        params = [SamplingParams(**{"temperature": 0, "max_tokens": 6} | s) for s in settings]
        return [r.outputs[0].token_ids for r in llm.generate(["One, two,"] * len(params), params)]

    ask.llm = llm
    return ask
