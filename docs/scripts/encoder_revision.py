"""The process that encodes images is not told of `revision`.

The argument is the folder `tiny-llava-next-r1-as-hub` in the kit's cache.

- `encoder-drops-revision` (sendnn-inference 2.6.3): A pinned Hub id answers otherwise than the
  folder of that revision. Under `HF_HUB_OFFLINE` vLLM hides that, by replacing the id with the
  folder, so the script takes that step out.
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

PINNED = "1" * 40


def likeliest(model, **engine_args):
    import torch
    from PIL import Image
    from start import start
    from vllm import SamplingParams
    from vllm.engine import arg_utils

    empty = torch.empty  # Zeros keep `image-padding-unwritten` out of the answer.
    torch.empty = lambda *sizes, **options: empty(*sizes, **options).zero_()
    arg_utils.get_model_path = lambda model, revision=None: model
    llm = start("chunked", model, **engine_args).llm
    prompt = {"prompt": "<image>?", "multi_modal_data": {"image": Image.new("RGB", (32, 32))}}
    (result,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1, logprobs=3))
    llm.llm_engine.engine_core.shutdown()
    return list(result.outputs[0].logprobs[0])


def in_a_process(model, **engine_args):
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(likeliest, model, **engine_args).result()


if __name__ == "__main__":
    os.environ |= {"HF_HUB_CACHE": f"{sys.argv[1]}/hub", "HF_HUB_OFFLINE": "1"}
    os.environ["SENDNN_INFERENCE_DYNAMO_BACKEND"] = "eager"
    (folder,) = Path(sys.argv[1]).glob(f"hub/*/snapshots/{PINNED}")
    right = in_a_process(str(folder))
    got = in_a_process("vllm-spyre-tests/tiny-layout", revision=PINNED)
    assert got == right, (got, right)
