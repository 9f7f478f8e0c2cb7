"""The two prompts of a sequence-to-sequence model such as BART."""

from vllm_spyre_tests._features.base import Feature
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.support import MatrixRow
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._vllm.hooks import OfflineCall


class EncoderDecoder(Feature):
    """A request has an `encoder_prompt`, and may have a `decoder_prompt`."""

    rows = (MatrixRow(name="encoder_decoder", error_words=r"encoder.decoder"),)
    """This is the feature's row in the support matrix, with the pattern by which errors name it."""

    def offline(self, request: Request, call: OfflineCall) -> None:
        if request.encoder_prompt is not None:
            given = request.decoder_prompt
            call.prompt = {
                "encoder_prompt": {"prompt_token_ids": list(request.encoder_prompt)},
                "decoder_prompt": None if given is None else {"prompt_token_ids": list(given)},
            }

    def why_invalid(self, request: Request, spec: EngineSpec, reference: Reference) -> str | None:
        for name in ("encoder_prompt", "decoder_prompt") if spec.setup.kind == "decoder" else ():
            if getattr(request, name) is not None:
                return f"a decoder takes no {name}"
        return None
