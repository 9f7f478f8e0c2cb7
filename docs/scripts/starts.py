"""In how the engine starts.

The arguments are the entry's id and, for the first four, a folder from `models/` in the kit's
cache.

- `context-cut-silently` (vllm-spyre 1.10.0; `tiny-narrow-r1`): In static batching and pooling, the
  warm-up shapes overrule the model and the flags. The log has only the result.
- `priority-crashes` (Both; `tiny-narrow-r1`): The scheduler takes its queue for a `deque`, and a
  priority queue is none.
- `prefill-threshold-crashes` (vllm-spyre 1.10.0; `tiny-narrow-r1`): vLLM schedules less than a
  chunk, and the runner expects a whole one.
- `own-code-ignored` (vllm-spyre 1.10.0; `layout-own_code-r1/model`): FMS reads `config.json` again,
  without the model's code.
- `documented-batch-of-one` (vllm-spyre 1.10.0): The docs promise a batch of 1, and the list has
  only 64.
- `twin-entry-hidden` (sendnn-inference 2.6.3): `multilingual-e5-large-instruct` is always taken for
  `multilingual-e5-large`.
"""

import os
import sys
import tempfile

from start import start

entry, *folder = sys.argv[1:]
if entry == "context-cut-silently":
    context = start("static", *folder, max_model_len=384).llm.model_config.max_model_len
    assert context == 384, context
elif entry == "priority-crashes":
    start("chunked", *folder, scheduling_policy="priority")({})
elif entry == "prefill-threshold-crashes":
    start("chunked", *folder, long_prefill_token_threshold=32).llm.generate([[100] * 160])
elif entry == "own-code-ignored":
    llm = start("chunked", *folder, trust_remote_code=True).llm
    core = llm.llm_engine.engine_core.engine_core
    built = core.model_executor.driver_worker.worker.model_runner.model.model.model.config
    assert built.norm_eps == llm.model_config.hf_config.rms_norm_eps, built.norm_eps
else:
    batch = "1" if entry == "documented-batch-of-one" else "4"
    for prefix in ("VLLM_SPYRE_", "SENDNN_INFERENCE_"):
        given = {"REQUIRE_KNOWN_CONFIG": "1", "WARMUP_PROMPT_LENS": "512"}
        os.environ |= {prefix + k: v for k, v in (given | {"WARMUP_BATCH_SIZES": batch}).items()}
    from transformers import XLMRobertaConfig
    from vllm import EngineArgs

    sizes = {"num_hidden_layers": 24, "vocab_size": 250002, "max_position_embeddings": 514}
    config = XLMRobertaConfig(
        architectures=["XLMRobertaModel"], position_embedding_type="absolute", **sizes
    )
    with tempfile.TemporaryDirectory() as model:
        config.save_pretrained(model)
        EngineArgs(model=model).create_engine_config()
