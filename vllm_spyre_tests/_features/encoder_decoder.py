"""The two prompts of a sequence-to-sequence model."""

from typing import Annotated

from vllm_spyre_tests._features.base import (
    EngineSpec,
    Feature,
    OfflineCall,
    Reference,
    Tokens,
    Trait,
)


class EncoderDecoder(Feature):
    """`prompt` is then the decoder prompt that the engine must make of `decoder_prompt`."""

    encoder_prompt: Annotated[Tokens | None, Trait.INPUT, Trait.IDS] = None
    """For such a model, `prompt` is the decoder prompt that the engine should build."""
    decoder_prompt: Annotated[Tokens | None, Trait.IDS] = None
    """The one that is sent, if any."""

    def offline(self, call: OfflineCall) -> None:
        if self.encoder_prompt is not None:
            given = self.decoder_prompt
            call.prompt = {
                "encoder_prompt": {"prompt_token_ids": list(self.encoder_prompt)},
                "decoder_prompt": None if given is None else {"prompt_token_ids": list(given)},
            }

    def problem(self, spec: EngineSpec, reference: Reference) -> str | None:
        for name in ("encoder_prompt", "decoder_prompt") if spec.setup.kind == "decoder" else ():
            if getattr(self, name) is not None:
                return f"a decoder takes no {name}"
        return None
