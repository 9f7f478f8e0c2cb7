"""The least that a script can do: import vLLM, and generate what the `basic` test generates."""

import sys

if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    folder, *prompts = sys.argv[1:]
    llm = LLM(folder, max_model_len=512, max_num_seqs=4, enable_prefix_caching=False)
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=20, logprobs=5, ignore_eos=True))
