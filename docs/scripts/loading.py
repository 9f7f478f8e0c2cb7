"""In what the Spyre plugins load. The arguments are the entry's id and a folder in the kit's cache.

- `quantised-means-fp8` (Both; `tiny-int8-r1`, and for vllm-spyre also `layout-gptq-r1/model`): The
  platform lists the scheme, and the loader then picks the attention for FP8.
- `pooling-drops-revision` (Both; `tiny-narrow-embedding-r1-as-hub`): The pooling runner calls
  `from_pretrained` with no revision. Under `HF_HUB_OFFLINE` vLLM hides that, by replacing the id
  with the revision's folder, so the script takes that step out.
"""

import os
import sys

from start import start

entry, folder = sys.argv[1:]
if entry == "quantised-means-fp8":
    try:
        start("chunked", folder)({})
    except ValueError as refusal:
        print("refused:", refusal)
else:
    os.environ |= {"HF_HUB_CACHE": f"{folder}/hub", "HF_HUB_OFFLINE": "1"}
    os.environ["SENDNN_INFERENCE_DYNAMO_BACKEND"] = os.environ["VLLM_SPYRE_DYNAMO_BACKEND"] = (
        "eager"
    )
    from transformers import AutoModel
    from vllm.engine import arg_utils

    arg_utils.get_model_path = lambda model, revision=None: model
    name, pinned = "vllm-spyre-tests/tiny-layout", "1" * 40
    core = start("static", name, revision=pinned).llm.llm_engine.engine_core.engine_core
    loaded = core.model_executor.driver_worker.worker.model_runner.model
    right = AutoModel.from_pretrained(name, revision=pinned)
    ours, theirs = (model.embeddings.word_embeddings.weight.float() for model in (loaded, right))
    assert ours.allclose(theirs, atol=1e-3), "the weights are not those of the pinned revision"
