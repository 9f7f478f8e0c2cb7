"""Embeddings and scores from sentence-transformers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from vllm_spyre_tests._data import corpus
from vllm_spyre_tests._data.errors import UsageError
from vllm_spyre_tests._data.expected import Expected, Noise, Query
from vllm_spyre_tests._data.vectors import distance


class Pooling:
    def __init__(self, folder: str, scoring: bool, trust_remote_code: bool) -> None:
        try:
            from sentence_transformers import CrossEncoder, SentenceTransformer
        except ImportError as error:
            raise UsageError(
                f"embedding and scoring models are judged by sentence-transformers: {error}. "
                "Install vllm-spyre-tests[pooling]"
            ) from None
        loader = CrossEncoder if scoring else SentenceTransformer
        self._load: Callable[[str], Any] = lambda dtype: loader(
            folder,
            device="cpu",
            trust_remote_code=trust_remote_code,
            model_kwargs={"torch_dtype": getattr(torch, dtype)},
        )
        self._model = self._load("float32")
        self._scoring = scoring

    def expect(self, queries: Sequence[Query]) -> list[Expected]:
        pairs = [(query.request.text, query.request.text_pair) for query in queries]
        if any(text is None or (self._scoring and pair is None) for text, pair in pairs):
            raise UsageError("a pooling request needs `text`, and for scoring `text_pair` too")
        return [Expected(vector=self._vector(self._model, *pair)) for pair in pairs]

    def noise(self, dtype: str) -> Noise:
        """How far `dtype` is from float32. For float32 itself, how far float64 is."""
        other = self._load("float64" if dtype == "float32" else dtype)
        parts = corpus.TEXT.split("\n\n")
        # Scores are most sensitive in mid-range, so most pairs are neither a match nor unrelated.
        pairs = [
            (part[:size], other_text)
            for size in (20, 120)
            for part in parts
            for other_text in (part[10:90], " ".join(part.split()[:30:2]))
        ]
        errors = [
            distance(self._vector(other, *pair), self._vector(self._model, *pair)) for pair in pairs
        ]
        return Noise(largest=max(errors), mean=sum(errors) / len(errors))

    def _vector(self, model: Any, text: str | None, pair: str | None) -> tuple[float, ...]:
        """One text at a time, so that no padding is involved."""
        options = {"convert_to_tensor": True, "show_progress_bar": False}
        if self._scoring:
            result = model.predict([(text, pair)], **options)
        else:
            result = model.encode([text], prompt="", **options)
        return tuple(result.double().flatten().tolist())
