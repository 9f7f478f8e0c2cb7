"""Forward passes of a Hugging Face model that generates.

A query is a request with the tokens that the engine gave. The model reads them all in one pass.
"""

import contextlib
import functools
import inspect
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from vllm_spyre_tests._base import corpus
from vllm_spyre_tests._base.terms import Precision
from vllm_spyre_tests._records.expected import TOP, Expected, Query, Rounding
from vllm_spyre_tests._records.locations import Comparison, Overflow
from vllm_spyre_tests._records.requests import Request, fields_with
from vllm_spyre_tests._records.traits import Trait
from vllm_spyre_tests._records.transcripts import Output
from vllm_spyre_tests._reference import overflows
from vllm_spyre_tests._reference.directions import Directions
from vllm_spyre_tests._reference.drafters import Drafters
from vllm_spyre_tests._reference.hooks import ReferenceHooks
from vllm_spyre_tests._reference.loading import load
from vllm_spyre_tests._reference.rounding import nudged_rotary_frequencies, rounding_at_random
from vllm_spyre_tests._reference.routing import FlippingTies, Routers
from vllm_spyre_tests._reference.shortlist import shortlist
from vllm_spyre_tests._reference.stages import Stages
from vllm_spyre_tests._reference.text import Text

_MAX_BATCH_TOKENS = 1024


class Generative:
    """A decoder or an encoder-decoder model, in float32."""

    def __init__(
        self,
        folder: str,
        text: Text,
        seq2seq: bool,
        trust_remote_code: bool,
        features: Sequence[ReferenceHooks],
    ) -> None:
        self._features = features
        self._model = load(Path(folder), seq2seq, trust_remote_code).requires_grad_(False)
        self._folder, self._text = Path(folder), text
        self._seq2seq = seq2seq
        self._drafters = Drafters(self._model, self._folder)

    def expect(self, queries: Sequence[Query]) -> list[Expected]:
        answers = {}
        groups = defaultdict(list)
        for index, query in enumerate(queries):
            groups[tuple(getattr(query.request, n) for n in fields_with(Trait.WEIGHTS))].append(
                index
            )
        for group in groups.values():
            with self._changed_for(queries[group[0]].request):
                for number, rows in self._logits([queries[index] for index in group]):
                    query = queries[group[number]]
                    answer = shortlist(query, rows, self._text)
                    if query.drafts:
                        # `leads` says by how much the drafter prefers the engine's tokens.
                        answer = answer.but(leads=self._drafters.leads(query))
                    answers[group[number]] = answer
        return [answers[index] for index in range(len(queries))]

    def greedy(self, request: Request) -> Output:
        """Generate, for tests in vLLM's style. The judge never needs this."""
        tokens: list[int] = []
        steps, ids, past = [], list(request.prompt), None
        source = {"input_ids": torch.tensor([request.encoder_prompt])} if self._seq2seq else {}
        while len(tokens) < request.max_tokens and not set(tokens[-1:]) & set(
            self._text.vocabulary.eos
        ):
            inputs = {"decoder_input_ids" if source else "input_ids": torch.tensor([ids])}
            with torch.no_grad():
                result = self._model(**source, **inputs, past_key_values=past, use_cache=True)
            top = result.logits[0, -1].log_softmax(-1).topk(request.logprobs or 1)
            steps.append(dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)))
            ids, past = [int(top.indices[0])], result.past_key_values
            tokens += ids
        text = self._text.decode(tokens, skip_special=True)
        return Output(request=0, tokens=tuple(tokens), logprobs=tuple(steps), text=text)

    def rounding(self, query: Query, precision: Precision, passes: int) -> list[Rounding]:
        """Measure how far each of the query's tokens moves when the model rounds to `precision`."""
        with self._changed_for(query.request):
            return self._rounding(query, precision, passes)

    def rounded(self, query: Query, precision: Precision) -> Output:
        """Return the picks, and the logprobs of the reported ids, of a pass that rounds."""
        with self._changed_for(query.request):
            (rows,) = self._noisy_logits(query, precision, 1)
        tables = [
            dict(zip(ids, row[list(ids)].tolist(), strict=True))
            for ids, row in zip(query.reported, rows.log_softmax(1), strict=True)
        ]
        return Output(request=0, tokens=rows.argmax(1).tolist(), logprobs=tuple(tables))

    def compare(
        self, query: Query, precision: Precision, path: str, reported: Sequence[Mapping[str, float]]
    ) -> Comparison:
        """Compare the model part by part with the engine's hidden states in the file `path`."""
        sequence = [*query.request.prompt, *query.tokens[:-1]]
        tables = [{int(token): value for token, value in table.items()} for table in reported]
        with self._changed_for(query.request):
            stages = Stages(
                self._model, lambda: next(self._logits([query]))[1], sequence, precision
            )
            return stages.compare(Path(path), tables)

    def overflow(self, query: Query) -> Overflow | None:
        """Return the first output of a module that float16 cannot hold."""
        with self._changed_for(query.request):
            return overflows.first_in(self._model, lambda: next(self._logits([query])))

    @contextlib.contextmanager
    def _changed_for(self, request: Request) -> Iterator[None]:
        """Apply the request's changes to the model, such as a LoRA adapter, with gradients off."""
        with contextlib.ExitStack() as changes:
            for feature in self._features:
                changes.enter_context(feature.in_reference(request, self._model, self._folder))
            changes.enter_context(torch.no_grad())
            yield

    def _rounding(self, query: Query, precision: Precision, passes: int) -> list[Rounding]:
        with Routers() as routers:
            ((_, exact),) = self._logits([query])
        plain = _rounding_errors(exact, self._noisy_logits(query, precision, passes))
        # FP8 flips near ties between experts often enough by itself.
        if not routers.scores or precision in ("float32", "float8"):
            return plain
        flipped = _rounding_errors(
            exact, self._noisy_logits(query, precision, passes), FlippingTies(routers)
        )
        return [token.but(across_ties=other) for token, other in zip(plain, flipped, strict=True)]

    def _noisy_logits(self, query: Query, precision: Precision, passes: int) -> Iterator[Any]:
        """Yield the logits of each noisy pass. In float32 the noise is in the rotary angles, since
        theirs is the one error that grows with the length.
        """
        if precision == "float32":
            for seed in range(passes):
                with nudged_rotary_frequencies(self._model, seed):
                    yield from (rows for _, rows in self._logits([query]))
        else:
            with rounding_at_random(self._model, precision):
                yield from (rows for _, rows in self._logits([query] * passes))

    def typical_rounding(self, precision: Precision) -> Rounding:
        """Return the median errors over the sample texts, and the 98th percentile of the worst."""
        measured = [
            token
            for query in self._samples()
            for token in self.rounding(query, precision, passes=2)
        ]
        return Rounding(
            spread=statistics.median(token.spread for token in measured),
            shift=statistics.median(token.shift for token in measured),
            worst=statistics.quantiles([token.worst for token in measured], n=50)[-1],
        )

    @functools.cached_property
    def directions(self) -> Directions:
        """How the logits would move if each part of the model were scaled."""
        heads = getattr(self._model.config.get_text_config(), "num_attention_heads", 1)
        return Directions(self._model, heads, self._logits, list(self._samples()))

    def _samples(self) -> Iterator[Query]:
        """Yield a few typical queries, of 48 tokens each: one passage, or snippets of 6 tokens."""
        corpus_ids = self._text.encode(corpus.TEXT, special=False)
        generator = random.Random(0)
        for run in (6, 48, 6, 48):
            starts = [generator.randrange(len(corpus_ids) - run) for _ in range(48 // run)]
            tokens = [token for start in starts for token in corpus_ids[start : start + run]]
            request = Request(self._text.encode(self._text.decode(tokens[:8])))
            if self._seq2seq:
                source = self._text.encode(self._text.decode(tokens))
                request = Request(self._text.vocabulary.decoder_start, encoder_prompt=source)
            yield Query(request=request, tokens=tuple(tokens[8:]))

    def _logits(self, queries: Sequence[Query]) -> Iterator[tuple[int, Any]]:
        """Yield each query's index with its float32 logits, one row per generated token."""
        text_only = [index for index, query in enumerate(queries) if not query.request.images]
        for number, rows in _text_logits(self._model, [queries[index] for index in text_only]):
            yield text_only[number], rows
        for index, query in enumerate(queries):
            if query.request.images:
                yield index, self._image_logits(query)

    def _image_logits(self, query: Query) -> Any:
        """Return the logits of a query with images. An image token that the engine generated is a
        plain token, with no image behind it.
        """
        request, read = query.request, query.tokens[:-1]
        inputs = dict(self._text.processed(request.messages, request.images))
        for name in [name for name in inputs if name.endswith("token_type_ids")]:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(read)))
        # The model finds images by `input_ids`, so only its embedding gets the generated ids.
        inputs["input_ids"] = torch.tensor([[*request.prompt, *[0] * len(read)]])
        ids = torch.tensor([[*request.prompt, *read]])
        # Without a mask, transformers reads positions that repeat as several packed sequences.
        inputs["attention_mask"] = torch.ones_like(ids)
        table = self._model.get_input_embeddings()
        with table.register_forward_pre_hook(lambda *_: (ids,)):
            logits = self._model(**inputs, use_cache=False).logits
        return logits[0, len(request.prompt) - 1 :].float()


def _rounding_errors(exact: Any, passes: Iterator[Any], within: Any = None) -> list[Rounding]:
    """Measure how far each token's logits move in the passes, which run inside `within`.

    `spread` is the standard deviation of the top logits' errors, `worst` the largest deviation, and
    `shift` the root mean square error of the logsumexp.
    """
    top, normaliser = exact.topk(min(TOP, exact.shape[1])), exact.logsumexp(1)
    with within or contextlib.nullcontext():
        pairs = [
            (rows.gather(1, top.indices) - top.values, rows.logsumexp(1) - normaliser)
            for rows in passes
        ]
    errors, shifts = (torch.stack(part) for part in zip(*pairs, strict=True))
    errors = errors - errors.mean(2, keepdim=True)  # by pass, token and id
    columns = (
        errors.var(2).mean(0).sqrt(),
        shifts.square().mean(0).sqrt(),
        errors.abs().amax((0, 2)),
    )
    return [Rounding(spread=a, shift=b, worst=c) for a, b, c in torch.stack(columns, 1).tolist()]


def _text_logits(model: Any, queries: Sequence[Query]) -> Iterator[tuple[int, Any]]:
    """Yield each query's index with its logits. Sequences of about one length share a pass.

    They are padded on the right, which no earlier position can see, so there is no mask or position
    to get wrong.
    """
    inputs = [[*query.request.prompt, *query.tokens[:-1]] for query in queries]
    batches: list[list[int]] = []
    for index in sorted(range(len(queries)), key=lambda index: -len(inputs[index])):
        width = len(inputs[batches[-1][0]]) if batches else 0
        alike = width and 2 * len(inputs[index]) > width and not model.config.is_encoder_decoder
        if alike and width * (len(batches[-1]) + 1) <= _MAX_BATCH_TOKENS:
            batches[-1].append(index)
        else:
            batches.append([index])
    can_trim = "logits_to_keep" in inspect.signature(model.forward).parameters
    for batch in batches:
        width = len(inputs[batch[0]])
        ids = torch.tensor([inputs[i] + [0] * (width - len(inputs[i])) for i in batch])
        arguments: dict[str, Any] = {"input_ids": ids, "use_cache": False}
        if source := queries[batch[0]].request.encoder_prompt:
            arguments |= {"input_ids": torch.tensor([source]), "decoder_input_ids": ids}
        else:
            # Without a mask, transformers builds a square one.
            arguments["attention_mask"] = torch.ones_like(ids)
            if can_trim:
                shortest = min(len(queries[index].request.prompt) for index in batch)
                arguments["logits_to_keep"] = width - shortest + 1
        logits = model(**arguments).logits.float()
        for row, index in enumerate(batch):
            first = len(queries[index].request.prompt) - 1 - (width - logits.shape[1])
            yield index, logits[row, first : first + len(queries[index].tokens)]
