"""Embeddings and scores from sentence-transformers."""

import functools
import importlib.metadata
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from vllm_spyre_tests._base import corpus
from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.terms import Precision
from vllm_spyre_tests._records.expected import Expected, Query, Rounding, distance
from vllm_spyre_tests._records.requests import Request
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
        pairs = [(query.request.text, query.request.text_pair) for query in queries]
        if any(text is None or (self._scoring and pair is None) for text, pair in pairs):
            raise UsageError("a pooling request needs `text`, and for scoring `text_pair` too")
        return [Expected(vector=self._vector(self._model, *pair)) for pair in pairs]

    def rounding(self, query: Query, precision: Precision, passes: int) -> list[Rounding]:
        """Measure how far the result moves when the model rounds to `precision` at random.

        `spread` is the root mean square of that distance over the passes.
        """
        pair = query.request.text, query.request.text_pair
        exact = self._vector(self._model, *pair)
        with rounding_at_random(self._network, precision):
            errors = [distance(self._vector(self._model, *pair), exact) for _ in range(passes)]
        return [Rounding(spread=math.hypot(*errors) / math.sqrt(passes))]

    def typical_rounding(self, precision: Precision) -> Rounding:
        """Return the mean of `rounding` over sample texts. For float32, return the largest
        distance of a sample's result from its result in float64.
        """
        if precision == "float32":
            finer = self._load("float64")
            errors = (
                distance(self._vector(finer, *pair), self._vector(self._model, *pair))
                for pair in _pairs()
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
            text, pair = query.request.text, query.request.text_pair
            if self._scoring:
                inputs = model.tokenizer([text], [pair], truncation=True, return_tensors="pt")
                yield index, getattr(model, self._activation)(model.model(**inputs).logits)
            else:
                yield index, model(model.tokenize([text]))["sentence_embedding"]

    def _vector(self, model: Any, text: str | None, pair: str | None) -> tuple[float, ...]:
        """Return the embedding or the score of one input. It runs alone, so there is no padding."""
        options = {"convert_to_tensor": True, "show_progress_bar": False}
        if self._scoring:
            result = model.predict([(text, pair)], **options)
        else:
            result = model.encode([text], prompt="", **options)
        return tuple(result.double().flatten().tolist())


def _samples() -> list[Query]:
    """Return half of `_pairs` as queries. Only the texts are read, so the prompt is a dummy."""
    return [Query(request=Request([0], text=text, text_pair=pair)) for text, pair in _pairs()[::2]]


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
