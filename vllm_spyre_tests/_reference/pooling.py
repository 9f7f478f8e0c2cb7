"""Embeddings and scores from sentence-transformers."""

import contextlib
import functools
import importlib.metadata
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from vllm_spyre_tests._base import corpus
from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.terms import Precision
from vllm_spyre_tests._records.expected import Expected, Query, Rounding, distance
from vllm_spyre_tests._records.locations import Overflow
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import Output
from vllm_spyre_tests._reference import overflows
from vllm_spyre_tests._reference.directions import Directions
from vllm_spyre_tests._reference.rounding import rounding_at_random


class Pooling:
    """An embedding model or a cross-encoder, in float32."""

    def __init__(self, folder: str, scoring: bool, trust_remote_code: bool) -> None:
        try:
            from sentence_transformers import CrossEncoder, SentenceTransformer
        except ImportError as error:
            raise UsageError(
                f"embedding and scoring models are judged by sentence-transformers: {error}. "
                "Install vllm-spyre-tests[pooling]"
            ) from None
        loader = CrossEncoder if scoring else SentenceTransformer
        # vllm-spyre's own tests pin sentence-transformers 3, whose cross-encoder has other names.
        is_old = scoring and importlib.metadata.version("sentence-transformers").startswith("3.")
        self._activation = "default_activation_function" if is_old else "activation_fn"
        self._load: Callable[[str], Any] = lambda dtype: loader(
            folder,
            device="cpu",
            trust_remote_code=trust_remote_code,
            **{
                "automodel_args" if is_old else "model_kwargs": {
                    "torch_dtype": getattr(torch, dtype)
                }
            },
        )
        self._model = self._load("float32")
        self._scoring = scoring
        self._network = (self._model.model if scoring else self._model).requires_grad_(False).eval()

    def expect(self, queries: Sequence[Query]) -> list[Expected]:
        requests = [query.request for query in queries]
        if any(request.text is None for request in requests):
            raise UsageError("a pooling request needs `text`")
        return [Expected(vector=self._vector(self._model, request)) for request in requests]

    def rounding(self, query: Query, precision: Precision, passes: int) -> list[Rounding]:
        """Measure how far the result moves when the model rounds to `precision` at random.

        `spread` is the root mean square of that distance over the passes.
        """
        model, request = self._model, query.request
        exact = self._vector(model, request)
        with rounding_at_random(self._network, precision):
            errors = [distance(self._vector(model, request), exact) for _ in range(passes)]
        return [Rounding(spread=math.hypot(*errors) / math.sqrt(passes))]

    def rounded(self, query: Query, precision: Precision) -> Output:
        with rounding_at_random(self._network, precision):
            return Output(request=0, vector=self._vector(self._model, query.request))

    def overflow(self, query: Query) -> Overflow | None:
        """Return the first output of a module that float16 cannot hold."""
        return overflows.first_in(self._network, lambda: self._vector(self._model, query.request))

    def typical_rounding(self, precision: Precision) -> Rounding:
        """Return the mean of `rounding` over sample texts. For float32, return the largest
        distance of a sample's result from its result in float64.
        """
        if precision == "float32":
            finer = self._load("float64")
            errors = (
                distance(self._vector(finer, request), self._vector(self._model, request))
                for request in _requests()
            )
            return Rounding(spread=max(errors))
        measured = [self.rounding(query, precision, passes=2)[0] for query in _samples()]
        return Rounding(spread=statistics.mean(result.spread for result in measured))

    @functools.cached_property
    def directions(self) -> Directions:
        """How the results would move if each part of the model were scaled."""
        network = self._network if self._scoring else self._model[0].auto_model
        heads = getattr(network.config, "num_attention_heads", 1)
        return Directions(network, heads, self._rows, _samples())

    def _rows(self, queries: Sequence[Query]) -> Iterator[tuple[int, Any]]:
        """Yield each query's index and `_vector`, computed so that it has a gradient."""
        model = self._model
        for index, query in enumerate(queries):
            request = query.request
            with self._activation_as_asked(model, request):
                if self._scoring:
                    result = self._score(model, request)
                else:
                    result = model(model.tokenize([request.text]))["sentence_embedding"]
            yield index, _shortened(result, request)

    def _score(self, model: Any, request: Request) -> Any:
        texts = [[text] for text in (request.text, request.text_pair) if text is not None]
        inputs = model.tokenizer(*texts, truncation=True, return_tensors="pt")
        return getattr(model, self._activation)(model.model(**inputs).logits)

    def _vector(self, model: Any, request: Request) -> tuple[float, ...]:
        """Return the embedding or the score of one input. It runs alone, so there is no padding."""
        options = {"convert_to_tensor": True, "show_progress_bar": False}
        with self._activation_as_asked(model, request):
            if self._scoring and request.text_pair is None:  # `predict` takes only pairs
                result = self._score(model, request)
            elif self._scoring:
                result = model.predict([(request.text, request.text_pair)], **options)
            else:
                result = model.encode([request.text], prompt="", **options)
        return tuple(_shortened(result, request).double().flatten().tolist())

    @contextlib.contextmanager
    def _activation_as_asked(self, model: Any, request: Request) -> Iterator[None]:
        """Without `use_activation`, a score is a logit, and an embedding is not normalised."""
        if request.use_activation:
            parts = []
        elif self._scoring:
            parts = [getattr(model, self._activation)]
        else:
            parts = [part for part in model if type(part).__name__ == "Normalize"]
        with contextlib.ExitStack() as patches:
            for part in parts:
                patches.enter_context(mock.patch.object(part, "forward", lambda given, **_: given))
            yield


def _shortened(result: Any, request: Request) -> Any:
    """Keep the first `dimensions` of an embedding, which vLLM normalises only after that."""
    if not request.dimensions:
        return result
    kept = result[..., : request.dimensions]
    return torch.nn.functional.normalize(kept, dim=-1) if request.use_activation else kept


def _samples() -> list[Query]:
    return [Query(request=request) for request in _requests()[::2]]


def _requests() -> list[Request]:
    """Return `_pairs` as requests. Only the texts are read, so the prompt is a dummy."""
    return [Request([0], text=text, text_pair=pair) for text, pair in _pairs()]


def _pairs() -> list[tuple[str, str]]:
    """Return sample pairs of texts. Rounding moves a middling score most, so both texts are cut
    from one paragraph, and match only in part.
    """
    return [
        (part[:size], other)
        for size in (20, 120)
        for part in corpus.TEXT.split("\n\n")
        for other in (part[10:90], " ".join(part.split()[:30:2]))
    ]
