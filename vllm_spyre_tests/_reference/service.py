"""The process that holds Hugging Face's models. It answers one question at a time."""

import ctypes
import gc
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.terms import POOLING_KINDS
from vllm_spyre_tests._processes.services import ServiceContext, when_orphaned
from vllm_spyre_tests._records.directions import Direction
from vllm_spyre_tests._records.expected import Query
from vllm_spyre_tests._records.requests import Request

if TYPE_CHECKING:
    from vllm_spyre_tests._reference.generative import Generative
    from vllm_spyre_tests._reference.pooling import Pooling
    from vllm_spyre_tests._reference.text import Text

_KEPT_BYTES = 2**30
"""Earlier models stay loaded beside the one in use, as long as all of them fit in this size."""


class _ModelStore:
    """The loaded models and tokenizers. Libraries are imported on first use, so a run whose answers
    are all cached costs nothing.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._texts: dict[str, Text] = {}
        self._models: dict[str, tuple[Generative | Pooling, int]] = {}

    def serve(self, connection: Connection) -> None:
        try:
            while True:
                question = connection.recv()
                with self._lock:
                    reply = self._reply(question)
                connection.send(reply)
        except (EOFError, OSError):
            connection.close()

    def _reply(self, question: dict[str, Any]) -> dict[str, Any]:
        try:
            return {"answer": self._answer(**question)}
        except UsageError as error:
            return {"error": str(error)}
        except TemplateError as error:
            return {"error": f"the chat template rejects the messages: {error}", "rejected": True}
        except Exception as error:
            traceback.print_exc()
            return {"error": f"{type(error).__name__}: {error}"}

    def _answer(self, model: dict[str, Any], method: str, arguments: list[Any]) -> Any:
        match method:
            case "unload":
                return self._make_room(0)
            case "is_loaded":
                return model["key"] in self._models
            case "load":
                return bool(self._model(model))
            case "vocabulary":
                return self._text(model).vocabulary.compact()
            # These two measure how far the logprobs move when the model rounds to a 16-bit format:
            # for the median token of a sample text, and for each token of one query.
            case "typical_rounding":
                return self._model(model).typical_rounding(*arguments).compact()
            case "rounding":
                query, precision, passes = Query.model_validate(arguments[0]), *arguments[1:]
                return [r.compact() for r in self._model(model).rounding(query, precision, passes)]
            case "rounded":
                query = Query.model_validate(arguments[0])
                return self._model(model).rounded(query, arguments[1]).compact()
            case "greedy":
                generative: Any = self._model(model)
                return generative.greedy(Request.model_validate(arguments[0])).compact()
            case "compare":
                generative = self._model(model)
                query = Query.model_validate(arguments[0])
                return generative.compare(query, *arguments[1:]).compact()
            case "overflow":
                overflow = self._model(model).overflow(Query.model_validate(arguments[0]))
                return overflow and overflow.compact()
            # A direction is how the logits would move if one part of the model were scaled.
            case "directions":
                return [direction.compact() for direction in self._model(model).directions.listed]
            case "project":  # This gives each vector's scalar product with every direction.
                query, (token_ids, vectors) = Query.model_validate(arguments[0]), arguments[1:]
                return self._model(model).directions.project(query, token_ids, vectors)
            case "effects":  # This gives the wanted directions themselves, at these token ids.
                given, token_ids, directions = arguments
                queries = [Query.model_validate(query) for query in given]
                wanted = [Direction.model_validate(direction) for direction in directions]
                return self._model(model).directions.effects(queries, token_ids, wanted)
            case "expect":
                queries = [Query.model_validate(query) for query in arguments]
                return [
                    answer.model_dump_json(exclude_defaults=True)
                    for answer in self._model(model).expect(queries)
                ]
            case _:
                return getattr(self._text(model), method)(*arguments)

    def _text(self, model: dict[str, Any]) -> "Text":
        from vllm_spyre_tests._reference.text import Text

        if model["key"] not in self._texts:
            self._texts[model["key"]] = Text(model["folder"], model["trust"])
        return self._texts[model["key"]]

    def _model(self, model: dict[str, Any]) -> "Generative | Pooling":
        from vllm_spyre_tests._reference.generative import Generative
        from vllm_spyre_tests._reference.pooling import Pooling

        key, folder, kind, trust = (model[name] for name in ("key", "folder", "kind", "trust"))
        if key not in self._models:
            self._make_room(_KEPT_BYTES - model["size"])
            if kind in POOLING_KINDS:
                self._models[key] = Pooling(folder, kind == "scoring", trust), model["size"]
            else:
                seq2seq, features = kind == "encoder_decoder", model["features"]
                loaded = Generative(folder, self._text(model), seq2seq, trust, features)
                self._models[key] = loaded, model["size"]
        self._models[key] = self._models.pop(key)  # the most recent goes last
        return self._models[key][0]

    def _make_room(self, allowed: int) -> None:
        """Unload the least recently used models, until the rest take at most `allowed` bytes."""
        while self._models and sum(size for _, size in self._models.values()) > allowed:
            del self._models[next(iter(self._models))]
            gc.collect()
            if sys.platform == "linux" and (
                trim := getattr(ctypes.CDLL(None), "malloc_trim", None)
            ):
                trim(0)


if __name__ == "__main__":
    _end = ServiceContext()
    when_orphaned(_end.owner, _end.leave)
    _store = _ModelStore()
    while True:
        threading.Thread(target=_store.serve, args=[_end.accept()], daemon=True).start()
