"""Load a model that is only in Mistral's own format into Hugging Face's classes.

That format has `params.json`, `consolidated.safetensors` and a tokenizer for mistral-common.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._models import contents, mistral


def config_of(folder: Path) -> Any:
    params = json.loads((folder / mistral.PARAMS).read_bytes())
    # These keys change the model's answers, and the kit cannot translate them.
    if keys := mistral.beyond_the_reference(params):
        raise UsageError(
            f"{folder / mistral.PARAMS} has {keys[0]!r}, which the kit cannot carry over to Hugging "
            "Face's code. Use a repository that has Hugging Face's files too"
        )
    return transformers.MistralConfig(**mistral.config(params))


def load(folder: Path) -> Any:
    import torch  # Imported late, so that a caller which needs only `Tokenizer` does not wait.
    from safetensors.torch import load_file

    config, weights = config_of(folder), {}
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    for path in contents.weight_files(folder):
        for name, tensor in load_file(path).items():
            if hf_name := mistral.name_in_transformers(name):
                # RoPE pairs adjacent rows in Mistral's code, and a head's halves in transformers.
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
    """The methods of a Hugging Face tokenizer that the kit calls, built on mistral-common."""

    chat_template = "Mistral's own"
    """Callers only ask whether there is a template. `chat` applies it."""

    def __init__(self, file: Path) -> None:
        try:
            from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
        except ImportError:
            raise UsageError(f"{file} needs mistral-common, which is not installed") from None
        self._chat_tokenizer = MistralTokenizer.from_file(str(file))
        self._text_tokenizer = self._chat_tokenizer.instruct_tokenizer.tokenizer
        self.eos_token_id = self._text_tokenizer.eos_id

    def __len__(self) -> int:
        return int(self._text_tokenizer.n_words)

    def __call__(self, text: str, pair: None, add_special_tokens: bool) -> dict[str, list[int]]:
        return {"input_ids": self._text_tokenizer.encode(text, bos=add_special_tokens, eos=False)}

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool, **_: Any) -> str:
        from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy

        policy = SpecialTokenPolicy.IGNORE if skip_special_tokens else SpecialTokenPolicy.KEEP
        return str(self._text_tokenizer.decode(list(tokens), policy))

    def chat(self, messages: Sequence[dict[str, Any]]) -> list[int]:
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        request = ChatCompletionRequest.from_openai(list(messages))
        return list(self._chat_tokenizer.encode_chat_completion(request).tokens)
