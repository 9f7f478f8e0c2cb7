"""With images.

The arguments are a folder of the zoo, the number of images, and the length of the text after them.

- `image-padding-unwritten` (sendnn-inference 2.6.3; `tiny-llava-next-r1 1 11`): The prompt's
  padding comes from `torch.empty`, and any NaN in it spreads to the answer.
- `several-images` (Both; `tiny-mistral3-r1 2 11`): The request is accepted, and its encoding
  raises. 1.10.0 dies, and 2.6.3 drops the request without telling its client.
- `image-in-chunks` (vllm-spyre 1.10.0; `tiny-mistral3-r1 1 150`): The whole image is merged into
  each chunk, and the engine dies.
- `llava-sizes-dropped` (vllm-spyre 1.10.0; `tiny-llava-next-r1 1 11`): An override of the head size
  replaces the language model's whole configuration, so the weights do not load.
"""

import sys

if __name__ == "__main__":
    import torch
    from PIL import Image
    from start import start

    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True, warn_only=True)  # torch.empty now gives NaN
    engine, count = start("chunked", sys.argv[1]).llm.llm_engine, int(sys.argv[2])

    from vllm import SamplingParams

    images = [Image.new("RGB", (64, 64), colour) for colour in ("red", "blue")[:count]]
    mark = "[IMG]" if "mistral3" in sys.argv[1] else "<image>"
    prompt = {
        "prompt": mark * count + "?" * int(sys.argv[3]),
        "multi_modal_data": {"image": images},
    }
    engine.add_request("0", prompt, SamplingParams(max_tokens=1, logprobs=1))
    results = []
    while engine.engine_core.engine_core.scheduler.requests:
        results += engine.step()
    engine.engine_core.shutdown()
    assert results, "the request is gone, and has no answer"
    logprobs = [entry.logprob for entry in results[0].outputs[0].logprobs[0].values()]
    assert all(logprob <= 0 for logprob in logprobs), logprobs
