"""Draws the requests of each round. The same model and sizes give the same requests in every run."""

import functools
import math
import random
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_spyre_tests._base.options import digest
from vllm_spyre_tests._base.terms import Capability, Mode
from vllm_spyre_tests._config.prompt_entries import Conversation
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.expected import TOP
from vllm_spyre_tests._records.measurements import Subject
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._session.prompts import Prompts

SAMPLES_PER_ROUND = 16
_ANSWER_TOKENS = 24
_SHORTEST_PROMPT = 12
_TIMED_PROMPT = 64
_PROMPTS_SENT_TWICE = 8
_PASSAGES, _PASSAGE_CHARACTERS = 5, 240
"""A pooling model's sample has this many passages, each of up to this length."""
_OWN_KIND = "your prompts"
_Round = tuple[list[Request], dict[str, Any]]
"""A round has its requests, and fields for its `Measurement`."""


@functools.cache
def _default_texts() -> list[tuple[str, str]]:
    """Return each text with its kind. A chat is a list of turns, of which the user has the first."""
    listed = tomllib.loads(Path(__file__).with_name("texts.toml").read_text("utf-8"))

    def chat(turns: list[str]) -> Conversation:
        roles = ("user", "assistant")
        return Conversation.of([{"role": roles[n % 2], "content": t} for n, t in enumerate(turns)])

    return [
        (kind, text if isinstance(text, str) else chat(text))
        for kind, texts in listed.items()
        for text in texts
    ]


class Rounds:
    """The requests for one engine, whose sizes are those that it really has."""

    def __init__(self, spec: EngineSpec, reference: Reference) -> None:
        self._spec, self._reference = spec, reference
        self._own = [(_OWN_KIND, text) for text in spec.settings.prompts]
        self._texts = self._own or _default_texts()
        self._pools = spec.setup.kind != "decoder"
        self._answer = 1 if self._pools else min(_ANSWER_TOKENS, spec.room(_SHORTEST_PROMPT))
        self._longest = spec.longest_prompt(self._answer)
        self.inputs = digest([self._texts, self._answer, self._longest])
        self.notices: dict[str, None] = {}

    def draw(self, subject: Subject, number: int) -> _Round:
        seed = f"{subject} {number}"
        self._random, self._prompts = random.Random(seed), Prompts(self._reference, seed)
        if subject == "quality":
            return self._passages() if self._pools else self._continuations()
        return self._loads() if subject == "speed" else self._twice()

    def _continuations(self) -> _Round:
        """Cut texts short, for the engine to continue. Each cut is drawn independently."""
        requests, kinds, next_tokens = [], [], []
        for _ in range(SAMPLES_PER_ROUND):
            kind, text = self._random.choice(self._texts)
            tokens = self._prompts.of_text(text)
            if self._own:  # Half of the user's prompts stay whole, since that is how they are used.
                cut = self._random.choice([len(tokens), self._random.randint(1, len(tokens))])
                if (length := min(cut, self._longest)) < cut:
                    self.notices[f"prompts were cut to {length} tokens. Set a larger `context`"] = (
                        None
                    )
            else:  # Each doubling of the length is as likely as the next.
                span = math.log(_SHORTEST_PROMPT), math.log(max(self._longest, _SHORTEST_PROMPT))
                length = min(round(math.exp(self._random.uniform(*span))), self._longest)
                tokens = self._lengthened(text, length)
            requests.append(Request(tokens[:length], max_tokens=self._answer, logprobs=TOP))
            kinds.append(kind)
            next_tokens.append(tokens[length] if length < len(tokens) else None)
        return requests, {"kinds": kinds, "next_tokens": next_tokens}

    def _lengthened(self, text: str, length: int) -> tuple[int, ...]:
        """Return over `length` tokens. If need be, other texts come first, and the cut is in this one."""
        tokens = self._prompts.of_text(text)
        if length < len(tokens):
            return tokens
        body = self._prompts.encode(f"\n\n{text}", special=False)
        before = length - self._random.randrange(len(body) // 4, min(len(body), length))
        others = self._random.sample(self._texts, len(self._texts))
        filler = self._prompts.encode(others[0][1])
        for number in range(1, before):
            if len(filler) < before:
                filler += self._prompts.encode(
                    f"\n\n{others[number % len(others)][1]}", special=False
                )
        return (*filler[:before], *body)

    def _passages(self) -> _Round:
        """Draw groups of a query and some passages. The first passage is from the query's text."""
        requests, kinds = list[Request](), list[str]()
        for _ in range(SAMPLES_PER_ROUND):
            kind, text = self._random.choice(self._texts)
            sources = [
                text,
                text,
                *(t for _, t in self._random.choices(self._texts, k=_PASSAGES - 2)),
            ]
            passages = [self._passage(source) for source in sources]
            query = self._passage(text)[: _PASSAGE_CHARACTERS // 4]
            requests += [self._pooled(query, passage, self._longest) for passage in passages]
            kinds += [kind] * _PASSAGES
        return requests, {"kinds": kinds, "group_size": _PASSAGES}

    def _passage(self, text: str) -> str:
        start = self._random.randrange(max(1, len(text) - _PASSAGE_CHARACTERS))
        return text[start : start + _PASSAGE_CHARACTERS].strip() or text

    def _pooled(self, query: str, passage: str, longest: int, **fields: Any) -> Request:
        """Make a request of at most `longest` tokens. Only a cross-encoder gets the query."""
        while True:
            text, pair = (query, passage) if self._spec.setup.kind == "scoring" else (passage, None)
            prompt = self._prompts.encode(text, pair)
            if len(prompt) <= longest or len(query + passage) <= 2:
                return Request(prompt, text=text, text_pair=pair, **fields)
            query, passage = (part[: max(1, len(part) * 3 // 4)] for part in (query, passage))

    def _loads(self) -> _Round:
        """Fill one slot, some, and all. No prompt is sent twice, so none comes from the cache."""
        slots, length = self._spec.slots, min(_TIMED_PROMPT, self._longest)
        answer = self._answer
        if self._spec.setup.mode is Mode.STATIC:  # Only the widest warm-up shape fills every slot.
            longest, new, _ = max(self._spec.setup.shapes.warmup, key=lambda shape: shape[2])
            length, answer = min(length, longest), min(answer, new)
        loads = sorted({1, round(math.sqrt(slots)), slots})
        phases = [phase for phase, load in enumerate(loads) for _ in range(load)]
        if self._pools:
            text = self._prompts.corpus
            return [self._pooled(text[:40], text, length, phase=n, timed=True) for n in phases], {}
        fields: dict[str, Any] = {"max_tokens": answer, "logprobs": None, "timed": True}
        fields["stream"] = self._spec.server
        return [Request(self._prompts.of_length(length), phase=n, **fields) for n in phases], {}

    def _twice(self) -> _Round:
        """Send short prompts alone and then together, and long ones twice running.

        A short prompt fills no block of the KV cache, so only its neighbours differ the second time.
        """
        shapes = self._spec.setup.shapes
        short = self._excerpts(min(shapes.block - 1, 2 * _SHORTEST_PROMPT))
        planned = [(prompt, "", n) for n, prompt in enumerate(short)]
        planned += [(prompt, "neighbours", len(short)) for prompt in short]
        length = shapes.chunk + shapes.block + 3
        caches = Capability.PREFIX_CACHING in self._spec.capabilities or self._spec.is_external
        for prompt in self._excerpts(length) if caches and length <= self._longest else ():
            planned += [(prompt, "", len(planned)), (prompt, "cache", len(planned) + 1)]
        requests = [
            Request(prompt, max_tokens=math.ceil(self._answer / 2), logprobs=None, phase=phase)
            for prompt, _, phase in planned
        ]
        return requests, {"kinds": [kind for _, kind, _ in planned]}

    def _excerpts(self, length: int) -> Sequence[tuple[int, ...]]:
        """Return prompts that begin at different places of the default texts."""
        text = "\n\n".join(text for _, text in _default_texts())
        starts = self._random.sample(range(len(text)), _PROMPTS_SENT_TWICE)
        turned = (text[start:] + text[:start] for start in starts)
        return [self._prompts.encode(one[: 8 * length])[:length] for one in turned]
