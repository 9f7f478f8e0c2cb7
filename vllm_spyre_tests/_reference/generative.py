"""Raw logits from one forward pass, reduced to what the judge needs."""

import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from vllm_spyre_tests._data import corpus
from vllm_spyre_tests._data.expected import Expected, ExpectedToken, Noise, Query, coarseness
from vllm_spyre_tests._data.scenarios import Request
from vllm_spyre_tests._data.transcripts import Output
from vllm_spyre_tests._reference.sampler import Row, Sampler
from vllm_spyre_tests._reference.text import Text

_TOP = 5
_BATCH_TOKENS = 1024


class Generative:
    def __init__(self, folder: str, text: Text, seq2seq: bool, trust_remote_code: bool) -> None:
        loader = AutoModelForSeq2SeqLM if seq2seq else AutoModelForCausalLM
        self._load: Callable[[str], Any] = lambda dtype: loader.from_pretrained(
            folder, torch_dtype=getattr(torch, dtype), trust_remote_code=trust_remote_code
        ).eval()
        self._model = self._load("float32")
        self._text = text
        self._seq2seq = seq2seq

    def expect(self, queries: Sequence[Query]) -> list[Expected]:
        answers = {i: self._reduce(queries[i], rows) for i, rows in _logits(self._model, queries)}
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
            with torch.inference_mode():
                result = self._model(**source, **inputs, past_key_values=past, use_cache=True)
            top = result.logits[0, -1].log_softmax(-1).topk(request.logprobs or 1)
            steps.append(dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)))
            ids, past = [int(top.indices[0])], result.past_key_values
            tokens += ids
        text = self._text.decode(tokens, skip_special=True)
        return Output(request=0, tokens=tuple(tokens), logprobs=tuple(steps), text=text)

    def noise(self, dtype: str) -> Noise:
        """The error of the top logprobs in `dtype`, on running text and on shuffled text."""
        pool = self._text.encode(corpus.TEXT, special=False)
        shuffle = random.Random(0)
        queries = []
        for index in range(8):
            run = 72 if index % 2 else 6
            starts = [shuffle.randrange(len(pool) - run) for _ in range(72 // run)]
            tokens = [token for start in starts for token in pool[start : start + run]]
            prompt = self._text.encode(self._text.decode(tokens[:8]))
            request = Request(prompt)
            if self._seq2seq:
                source = self._text.encode(self._text.decode(tokens))
                request = Request(self._text.vocabulary.decoder_start, encoder_prompt=source)
            queries.append(Query(request=request, tokens=tuple(tokens[8:])))
        exact = {
            index: rows.log_softmax(-1).topk(_TOP) for index, rows in _logits(self._model, queries)
        }
        errors = []
        for index, rows in _logits(self._load(dtype), queries):
            rounded = rows.log_softmax(-1).gather(1, exact[index].indices).tolist()
            for got, right in zip(rounded, exact[index].values.tolist(), strict=True):
                errors.append(
                    max(abs(a - b) / coarseness(b) for a, b in zip(got, right, strict=True))
                )
        return Noise(largest=max(errors), mean=sum(errors) / len(errors))

    def _reduce(self, query: Query, logits: Any) -> Expected:
        request, text = query.request, self._text
        bad_words = [tokens for word in request.bad_words for tokens in text.spellings(word)]
        sampler = Sampler(query, text.vocabulary.eos, bad_words, _exponentials(query))
        pieces, tails, ragged = text.pieces(query)
        tops = logits.topk(min(max(request.logprobs or 0, _TOP), logits.shape[1])).indices.tolist()
        expected = []
        for position, token in enumerate(query.tokens):
            row = logits[position].double()
            total, scores = float(row.logsumexp(0)), row.numpy()
            choice = sampler.choose(scores, position)
            reported = query.reported[position] if position < len(query.reported) else ()
            wanted = {token, choice.pick, *tops[position], *reported}
            expected.append(
                ExpectedToken(
                    logprobs={t: float(scores[t]) - total for t in sorted(wanted)},
                    top=tuple(tops[position]),
                    pick=choice.pick,
                    accepted=choice.accepted,
                    draw=choice.draw,
                    names=(text.decode([token]), text.decode([choice.pick])),
                    piece=pieces[position],
                )
            )
        return Expected(tokens=tuple(expected), tails=tails, ragged_start=ragged)


def _exponentials(query: Query) -> Callable[[int], Row] | None:
    if query.request.seed is None or not query.replay_seed:
        return None
    generator = torch.Generator().manual_seed(query.request.seed + query.sample)
    return lambda size: np.asarray(torch.empty(size).exponential_(generator=generator), float)


def _logits(model: Any, queries: Sequence[Query]) -> Iterator[tuple[int, Any]]:
    """Each query's index with its float32 logits, one row per generated token.

    Sequences of about one length share a pass. They are padded on the right, which no earlier
    position can see, so there is no mask or position to get wrong.
    """
    inputs = [[*query.request.prompt, *query.tokens[:-1]] for query in queries]
    batches: list[list[int]] = []
    for index in sorted(range(len(queries)), key=lambda index: -len(inputs[index])):
        width = len(inputs[batches[-1][0]]) if batches else 0
        alike = width and 2 * len(inputs[index]) > width and not model.config.is_encoder_decoder
        if alike and width * (len(batches[-1]) + 1) <= _BATCH_TOKENS:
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
        elif can_trim:
            shortest = min(len(queries[index].request.prompt) for index in batch)
            arguments["logits_to_keep"] = width - shortest + 1
        with torch.inference_mode():
            logits = model(**arguments).logits.float()
        for row, index in enumerate(batch):
            first = len(queries[index].request.prompt) - 1 - (width - logits.shape[1])
            yield index, logits[row, first : first + len(queries[index].tokens)]
