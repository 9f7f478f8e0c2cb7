"""The kit caches the answers of the reference, which is Hugging Face's model, so a repeated run
need not load it.

An answer is computed again if the model's files, the request, the engine's tokens, the kit or a
library has changed, but not if only a tolerance has. The cache takes about 256 MiB at most, and a
damaged entry is computed again. If the kit's cache cannot be written, the temporary folder is used.
"""

# For each token, the cache holds the logprobs that a check could need.

import contextlib
import functools
import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vllm_spyre_tests._base.cache import shared_cache
from vllm_spyre_tests._base.errors import NoReference
from vllm_spyre_tests._base.packages import installed_version
from vllm_spyre_tests._base.terms import Precision
from vllm_spyre_tests._models import contents, variants
from vllm_spyre_tests._records.directions import Direction, Ids
from vllm_spyre_tests._records.expected import Expected, Query, Rounding, Vocabulary
from vllm_spyre_tests._records.images import Image
from vllm_spyre_tests._records.locations import Comparison, Overflow
from vllm_spyre_tests._records.recordings import LIBRARIES, Weights
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import Output
from vllm_spyre_tests._reference.hooks import ReferenceHooks

SERVICE = "vllm_spyre_tests._reference.service"
_TIMEOUT_SECONDS = 3600
_NEEDS_WEIGHTS = ("rounding", "rounded", "typical_rounding", "greedy", "directions", "project")


class Rejected(NoReference, ValueError):
    """The model's chat template does not take these messages."""


@functools.cache
def software() -> list[str | None]:
    """Return a hash of the kit's code and the libraries' versions, on which the answers depend. The
    GitHub action keys its cache by this too.
    """
    kit, parts = (
        Path(__file__).parents[1],
        ("_reference", "_records", "_features", "_models", "_base"),
    )
    sources = sorted(path for part in parts for path in (kit / part).glob("*.py"))
    code = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return [code, *map(installed_version, LIBRARIES)]


class Reference:
    """Hugging Face's answers for one model, from the cache or from the process in `service.py`."""

    def __init__(
        self,
        weights: Weights,
        folder: Path,
        connect: Callable[[], Connection],
        before_loading: Callable[["Reference"], None],
        features: Sequence[ReferenceHooks],
    ) -> None:
        """`before_loading` runs ahead of each question that needs the weights in memory.

        The `features` change the model for some requests, as an adapter does.
        """
        self.weights = weights
        self.size = contents.float32_size(folder)
        self.folder, self._connect = folder, connect
        self._before_loading, self._features = before_loading, features
        self._cache = shared_cache()
        processor = hashlib.sha256(b"".join(map(Path.read_bytes, contents.processor_files(folder))))
        identity = weights.fingerprint, processor.hexdigest(), weights.kind
        self._model = {
            "key": f"{identity} {weights.trust_remote_code}",
            "folder": str(folder),
            "kind": weights.kind,
            "trust": weights.trust_remote_code,
            "size": self.size,
            "features": features,
        }

    def configured(self, changes: Mapping[str, float | None]) -> "Reference | None":
        """Return the reference for this model with other values in `config.json`. The values may
        come from a stored file and must name no code, so anything but a number or None for an
        existing key gives None.
        """
        config = contents.config(self.folder)
        if not all(k in config and isinstance(v, int | float | None) for k, v in changes.items()):
            return None
        folder = variants.with_config(self.folder, config | dict(changes))
        weights = self.weights.but(fingerprint=f"{self.weights.fingerprint} {dict(changes)}")
        return Reference(weights, folder, self._connect, self._before_loading, self._features)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.model_validate(self._cached("vocabulary"))

    def encode(self, text: str, pair: str | None = None, special: bool = True) -> tuple[int, ...]:
        return tuple(self._cached("encode", text, pair, special))

    def chat(
        self, messages: Sequence[dict[str, str]], images: Sequence[Image] = (), **options: Any
    ) -> tuple[int, ...]:
        if images:
            return tuple(self._cached("chat_with_images", messages, [i.compact() for i in images]))
        return tuple(self._cached("chat", messages, options))

    def decode(self, tokens: Sequence[int], skip_special: bool = False) -> str:
        return str(self._cached("decode", tokens, skip_special))

    def greedy(self, request: Request) -> Output:
        return Output.model_validate(self._cached("greedy", request.compact()))

    def expect(self, queries: Sequence[Query]) -> list[Expected]:
        """Return the model's logprobs for each query, which is a request with the engine's tokens.

        Each has its own cache entry, and uncached ones share a call.
        """
        questions = [query.compact() for query in queries]
        keys = [self._key("expect", [question]) for question in questions]
        answers = [self._cache.get(key) for key in keys]
        missing = [index for index, answer in enumerate(answers) if answer is None]
        if missing:
            self._before_loading(self)
            fresh = self._ask("expect", [questions[index] for index in missing])
            for index, answer in zip(missing, fresh, strict=True):
                answers[index] = answer
                self._cache.put(keys[index], answer)
        return [Expected.model_validate_json(answer) for answer in answers]

    def rounding(self, query: Query, precision: Precision, passes: int) -> list[Rounding]:
        """Measure how far the logprobs at each token move when the model rounds to this precision.

        Each of the `passes` is a forward pass that rounds in another random way.
        """
        answer = self._cached("rounding", query.model_inputs_only().compact(), precision, passes)
        return [Rounding.model_validate(token) for token in answer]

    def rounded(self, query: Query, precision: Precision) -> Output:
        """Return what an engine would answer whose only error is that it rounds to this precision."""
        return Output.model_validate(self._cached("rounded", query.compact(), precision))

    def typical_rounding(self, precision: Precision) -> Rounding:
        """Summarise `rounding` over the tokens of a few sample texts, mostly by the median."""
        return Rounding.model_validate(self._cached("typical_rounding", precision))

    @functools.cached_property
    def directions(self) -> list[Direction]:
        """The model's directions. Each is how the logits would move if one part were scaled."""
        return [Direction.model_validate(direction) for direction in self._cached("directions")]

    def project(self, query: Query, ids: Ids, vectors: Sequence[Any]) -> list[list[float]]:
        """Return the scalar product of each of these vectors with each direction.

        A vector has one number for each logit that `ids` picks out, such as the engine's error there.
        """
        return list(self._cached("project", query.compact(), ids, vectors))

    def effects(
        self, queries: Sequence[Query], ids: Sequence[Ids], directions: Sequence[Direction]
    ) -> list[list[list[float]]]:
        """Return how each query's logits at `ids` move along each direction, per unit of scale.

        Each pair of a direction (a row) and a query (a column) has its own cache entry.
        """
        questions = [query.compact() for query in queries]
        keys = [
            [
                self._key("effects", [*pair, direction.module, direction.head])
                for pair in zip(questions, ids, strict=True)
            ]
            for direction in directions
        ]
        effects = [[self._cache.get(key) for key in row] for row in keys]
        lacking = defaultdict(list)
        for row, row_effects in enumerate(effects):
            lacking[tuple(n for n, effect in enumerate(row_effects) if effect is None)].append(row)
        for columns, rows in ((columns, rows) for columns, rows in lacking.items() if columns):
            self._before_loading(self)
            asked = [questions[n] for n in columns], [ids[n] for n in columns]
            fresh = self._ask("effects", (*asked, [directions[row].compact() for row in rows]))
            for row, row_effects in zip(rows, fresh, strict=True):
                for column, effect in zip(columns, row_effects, strict=True):
                    effects[row][column] = effect
                    self._cache.put(keys[row][column], effect)
        return effects

    def compare(
        self,
        query: Query,
        precision: Precision,
        capture: Path,
        reported: Sequence[Mapping[int, float]],
    ) -> Comparison:
        """Compare each part of the model with what an engine's hooks saved, without the cache."""
        self._before_loading(self)
        arguments = query.compact(), precision, str(capture), reported
        return Comparison.model_validate(self._ask("compare", arguments))

    def overflow(self, query: Query) -> Overflow | None:
        """Return the first output of a module that float16 cannot hold, if this query has one."""
        self._before_loading(self)
        answer = self._ask("overflow", [query.compact()])
        return Overflow.model_validate(answer) if answer else None

    def preload(self) -> None:
        """Start loading the model without waiting, unless earlier runs have left answers."""
        if self._cache.get(self._key("load", ())) is None:
            self._cache.put(self._key("load", ()), True)
            with contextlib.suppress(OSError), self._connect() as connection:
                connection.send({"model": self._model, "method": "load", "arguments": []})

    def is_loaded(self) -> bool:
        return bool(self._ask("is_loaded", ()))

    def unload(self) -> None:
        self._ask("unload", ())

    def _key(self, method: str, arguments: Sequence[Any]) -> Any:
        return [self._model["key"], software(), method, arguments]

    def _cached(self, method: str, *arguments: Any) -> Any:
        key = self._key(method, arguments)
        if (answer := self._cache.get(key)) is None:
            if method in _NEEDS_WEIGHTS:
                self._before_loading(self)
            answer = self._ask(method, arguments)
            self._cache.put(key, answer)
        return answer

    def _ask(self, method: str, arguments: Sequence[Any]) -> Any:
        plain = json.loads(json.dumps(arguments))  # the service cannot import a test's own types
        try:
            with self._connect() as connection:
                connection.send({"model": self._model, "method": method, "arguments": plain})
                silence = {"error": f"it gave no answer in {_TIMEOUT_SECONDS} s"}
                reply: dict[str, Any] = (
                    connection.recv() if connection.poll(_TIMEOUT_SECONDS) else silence
                )
        except (EOFError, OSError):
            reply = {"error": "its process ended, which usually means that memory ran out"}
        if "error" in reply:
            kind = Rejected if reply.get("rejected") else NoReference
            raise kind(f"the reference for {self.weights.source} failed: {reply['error']}")
        return reply["answer"]
