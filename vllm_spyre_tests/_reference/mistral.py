"""Load a model that is only in Mistral's own format into Hugging Face's classes."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._models import contents, mistral


def config_of(folder: Path) -> Any:
    params = json.loads((folder / mistral.PARAMS).read_bytes())
    if keys := mistral.beyond_the_reference(params):
        raise UsageError(
            f"{folder / mistral.PARAMS} has {keys[0]!r}, which the kit cannot carry over to Hugging "
            "Face's code. Use a repository that has Hugging Face's files too"
        )
    return transformers.MistralConfig(**mistral.config(params))


def load(folder: Path) -> Any:
    import torch  # not at the top, since the tokenizer is asked for first, and needs none
    from safetensors.torch import load_file

    config, weights = config_of(folder), {}
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    for path in contents.weight_files(folder):
        for name, tensor in load_file(path).items():
            if hf_name := mistral.name_in_transformers(name):
                rotated = hf_name.endswith(("q_proj.weight", "k_proj.weight"))
                weights[hf_name] = (
                    tensor[mistral.rotary_rows(len(tensor), head_dim)] if rotated else tensor
                )
    model, loading_info = transformers.MistralForCausalLM.from_pretrained(
        None, config=config, state_dict=weights, torch_dtype=torch.float32, output_loading_info=True
    )
    if missing := sorted(loading_info["missing_keys"]):
        raise UsageError(f"the weights in {folder} lack what Hugging Face calls {missing[0]}")
    return model


class Tokenizer:
    """As much of a Hugging Face tokenizer as `Text` uses, built on Mistral's own library."""

    chat_template = "Mistral's own"

    def __init__(self, file: Path) -> None:
        try:
            from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
        except ImportError:
            raise UsageError(f"{file} needs mistral-common, which is not installed") from None
        self._whole = MistralTokenizer.from_file(str(file))
        self._plain = self._whole.instruct_tokenizer.tokenizer
        self.eos_token_id = self._plain.eos_id

    def __len__(self) -> int:
        return int(self._plain.n_words)

    def __call__(self, text: str, pair: None, add_special_tokens: bool) -> dict[str, list[int]]:
        return {"input_ids": self._plain.encode(text, bos=add_special_tokens, eos=False)}

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool, **_: Any) -> str:
        from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy

        policy = SpecialTokenPolicy.IGNORE if skip_special_tokens else SpecialTokenPolicy.KEEP
        return str(self._plain.decode(list(tokens), policy))

    def chat(self, messages: Sequence[dict[str, Any]]) -> list[int]:
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        request = ChatCompletionRequest.from_openai(list(messages))
        return list(self._whole.encode_chat_completion(request).tokens)
