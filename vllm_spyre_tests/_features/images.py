"""A request's messages may hold images, each drawn from a seed or given as a file's bytes.

Tests marked `multimodal` run on each model whose configuration has a `vision_config`. The reference
is Hugging Face's processor and model, so the tokens that stand for an image are checked too.

An image may be PNG, JPEG, WebP, GIF or BMP, of at most 4 MiB and 4,194,304 pixels. It is turned
upright and made RGB before vLLM or the reference sees it. A URL is refused. A scenario file (a list
of requests) gives `{"seed": 1, "width": 90, "height": 30}`, or `{"file": "cat.jpg"}` relative to
itself. A test's stored transcript keeps the seed or the bytes.

On CPU, the forked engines of these models run with `torch.empty` filled with NaN, so a plugin that
reads memory which it never wrote fails every time.
"""

# In some versions of transformers, LLaVA-NeXT omits the `logits_scaling` of a Granite language
# model, and the reference then puts that step back.
#
# The forked engines run on one thread, because vLLM processes an image before it forks its workers.

from collections.abc import Sequence
from typing import Any

from vllm_spyre_tests._features.base import Feature
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.images import Image, with_images
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.support import MatrixRow
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._vllm.hooks import HttpCall, OfflineCall, built


class Images(Feature):
    """vLLM applies the chat template, and turns each image into tokens."""

    rows = (
        MatrixRow(name="images", error_words=r"multi.?modal\w*|images?|vision", per_request=True),
    )

    def offline(self, request: Request, call: OfflineCall) -> None:
        """Send the images with special tokens off, as the server does. `LLM.chat` may otherwise
        add a second BOS (the known failure `chat-doubles-bos`), which would hide other faults.
        """
        if request.images:
            call.messages = with_images(request.messages, request.images, _as_url)
            call.preprocessing = {"tokenization_kwargs": {"add_special_tokens": False}}

    def http(self, request: Request, call: HttpCall) -> None:
        if request.images:
            call.messages = built(with_images(request.messages, request.images, _as_url))

    def why_invalid(self, request: Request, spec: EngineSpec, reference: Reference) -> str | None:
        if not request.images:
            return None
        if not spec.setup.multimodal:
            return "it has images, and the model takes none"
        if (ids := reference.chat(request.messages, request.images)) != request.prompt:
            return f"messages and images do not encode to prompt, but to {list(ids)}"
        return None

    def why_not_locatable(self, spec: EngineSpec, requests: Sequence[Request]) -> str | None:
        """Say why a failure cannot be traced to one layer of the model."""
        if any(request.images for request in requests):
            return "the kit cannot follow images through a model"
        return None


def _as_url(image: Image) -> dict[str, Any]:
    """Return the part of a message for an image. `built` turns the image into its data URL."""
    return {"type": "image_url", "image_url": {"url": image}}
