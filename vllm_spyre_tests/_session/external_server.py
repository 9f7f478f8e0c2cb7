"""The kit takes the API key out of the answers of a server that someone else started."""

from collections.abc import Sequence

from vllm_spyre_tests._base.secrets import api_key, without_key
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import Transcript
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._vllm.base import NoAnswer
from vllm_spyre_tests._vllm.server import RunningServer


class KeyHidingServer(RunningServer):
    """A client for an external server, which may echo the API key in an answer.

    If the token ids spell the key, the model itself generated it, and the text stays as it is.
    """

    def __init__(self, spec: EngineSpec, reference: Reference) -> None:
        assert spec.settings.base_url
        self._reference = reference
        url, kind = spec.settings.base_url, spec.setup.kind
        super().__init__(url, spec.model.id, kind, spec.step_timeout, FEATURES)

    def run(self, requests: Sequence[Request]) -> Transcript:
        try:
            return self._without_the_key(super().run(requests))
        except NoAnswer as no_answer:
            no_answer.transcript = no_answer.transcript and self._without_the_key(
                no_answer.transcript
            )
            raise

    def _without_the_key(self, transcript: Transcript) -> Transcript:
        if not (key := api_key()):
            return transcript
        outputs = []
        for output in transcript.outputs:
            texts = output.model_dump(include={"text", "reasoning", "finish_reason"})
            echoes = {name: text for name, text in texts.items() if text and key in text}
            if output.finish_reason in ("stop", "length", "abort"):
                echoes.pop("finish_reason", None)  # a short key may be part of vLLM's own word
            if echoes and key not in self._text_of(output.tokens):
                masked = {name: without_key(t, even_in_a_word=True) for name, t in echoes.items()}
                output = output.but(**masked)
            outputs.append(output)
        return transcript.but(outputs=outputs)

    def _text_of(self, tokens: Sequence[int]) -> str:
        size = self._reference.vocabulary.size
        return self._reference.decode([token for token in tokens if 0 <= token < size], True)
