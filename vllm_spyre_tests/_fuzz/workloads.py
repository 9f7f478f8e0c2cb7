"""A workload is a random, valid list of requests for one engine.

Lengths are drawn towards the engine's boundaries: multiples of the block size and of the chunk
(`max_num_batched_tokens`), and the longest prompt. A value that a list repeats is likelier.
"""

import random
from collections.abc import Sequence
from typing import Any

from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._features.base import RandomRequest
from vllm_spyre_tests._fuzz.steering import Steering
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.known_failures import KnownFailure
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import Transcript
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._session.prompts import Prompts

_REMEMBERED_PROMPTS, _MAX_SLOTS_FILLED, _STEERING_TRIES = 6, 16, 20


class Workloads:
    """A sequence of workloads.

    The sequence depends only on the seed, the tokenizer, the engine's sizes and the answers so far.
    """

    def __init__(
        self,
        spec: EngineSpec,
        reference: Reference,
        seed: int,
        avoided: Sequence[KnownFailure],
        fuzzing: bool = True,
    ) -> None:
        """If `fuzzing` is false, all sampling is seeded, so every run gives the same tokens."""
        self._spec, self._fuzzing, self._logprobs = spec, fuzzing, spec.logprobs
        self._random = random.Random(seed)
        self._prompts = Prompts(reference, f"workload {seed}")
        self._steering = Steering(spec, avoided)
        self._unsupported_fields = [
            name for feature in FEATURES for name in feature.unsupported_fields(spec)
        ]
        self._longest = spec.longest_prompt()
        self._recent_prompts: list[tuple[int, ...]] = []
        self._turns: list[tuple[int, ...]] = []
        """Each of these is a recent prompt followed by its answer."""
        self._vocabulary_size = self._prompts.vocabulary_size

    def learn(self, transcript: Transcript) -> None:
        """Remember these answers, so that later prompts can continue them like a conversation."""
        for output in transcript.outputs:
            request = transcript.requests[output.request]
            turn = (*request.prompt, *output.tokens)
            repeatable = not request.is_unseeded
            fits = output.finish_reason and len(turn) < self._longest
            if repeatable and fits and self._steering.may_follow(request, output):
                self._turns = [*self._turns[-_REMEMBERED_PROMPTS:], turn]

    def next(self) -> list[Request]:
        """Return a workload. Steering drops the requests that would meet a known failure.

        If it drops every request of every try, return the last try unchanged.
        """
        for _ in range(_STEERING_TRIES):
            if steered := self._steering.steered(drawn := self._drawn()):
                return steered
        return drawn

    def _drawn(self) -> list[Request]:
        rng = self._random
        if self._fuzzing and rng.random() < 0.04:
            return self._identical_requests()
        count = rng.choice([1, 2, 3, 3, 4, 5, min(self._spec.slots, _MAX_SLOTS_FILLED) + 2])
        logprobs = [None] if rng.random() < 0.15 else [*[self._logprobs] * 5, 1, 0, None]
        common_end = rng.choice([2, 4, 7])  # Several requests then finish in one step.
        # Each workload favours a few kinds of setting, so that they meet one another in a batch.
        # Each of these methods takes the request's `max_tokens`.
        kinds = [
            self._sampling_fields,
            self._penalty_fields,
            self._bias_fields,
            self._mask_fields,
            self._stop_fields,
        ]
        favoured = rng.sample(kinds, rng.choice([0, 1, 1, 2, 3]))
        requests = []
        for _ in range(count):
            prompt = self._prompt()
            block = self._spec.setup.shapes.block
            to_block_end = -len(prompt) % block + rng.choice([0, 0, 1])
            wanted = rng.choice([1, 2, 3, 6, 10, 16, 20, block + 2, *[common_end] * 3])
            if 0 < to_block_end < 20 and rng.random() < 0.4:
                wanted = to_block_end
            fields: dict[str, Any] = {
                "max_tokens": min(wanted, self._spec.room(len(prompt))),
                "logprobs": rng.choice(logprobs),
                "arrives_at": rng.choice([0, 0, rng.randrange(12)]),
            }
            if rng.random() < 0.15:
                fields["aborted_at"] = fields["arrives_at"] + rng.randrange(8)
                if rng.random() < 0.3:  # The request asks for far more room than it will use.
                    fields["max_tokens"] = self._spec.room(len(prompt))
            drawing = RandomRequest(
                spec=self._spec, random=rng, fuzzing=self._fuzzing, prompt=prompt
            )
            for feature in FEATURES:
                fields |= feature.random_fields(drawing)
            for kind in favoured:
                if rng.random() < 0.65:
                    fields |= kind(fields["max_tokens"])
            requests.append(self._valid(Request(prompt, **fields)))
        return requests

    def _valid(self, request: Request) -> Request:
        """Drop fields that the engine lacks, that conflict, or that make a test unrepeatable."""
        request = request.without(*self._unsupported_fields)
        if not self._fuzzing and request.seed is None:
            request = request.without("temperature", "top_k", "top_p", "min_p")
        if request.allowed_token_ids:  # Other masks could leave no token allowed.
            request = request.without("bad_words", "min_tokens")
        return request

    def _identical_requests(self) -> list[Request]:
        """Return four unseeded copies of a request. Equal answers betray shared random numbers."""
        prompt = self._prompts.of_length(min(self._random.randint(1, 24), self._longest))
        tokens = min(20, self._spec.room(len(prompt)))
        temperature = self._random.choice([0.7, 1.5])
        return [
            Request(prompt, max_tokens=tokens, logprobs=self._logprobs, temperature=temperature)
        ] * 4

    def _prompt(self) -> tuple[int, ...]:
        rng, shapes = self._random, self._spec.setup.shapes
        edge = rng.choice([shapes.block * rng.randint(1, 4), shapes.chunk * rng.randint(1, 3)])
        near = rng.choice([edge, edge, edge, self._longest]) + rng.choice([-5, -2, -1, 0, 0, 1, 2])
        length = rng.choice(
            [near, near, rng.randint(1, 24), rng.randint(1, 24), rng.randint(1, edge)]
        )
        length = max(1, length if length <= self._longest else rng.randint(1, self._longest))
        start: tuple[int, ...] = ()
        reuse = 0.5 if Capability.PREFIX_CACHING in self._spec.capabilities else 0.1
        if self._turns and rng.random() < reuse / 2:
            start = rng.choice(self._turns)
            length = min(len(start) + rng.choice([1, 3, shapes.chunk]), self._longest)
        elif self._recent_prompts and rng.random() < reuse:
            earlier = rng.choice(self._recent_prompts)
            start = earlier[
                : rng.choice([len(earlier), max(1, near), rng.randint(1, len(earlier))])
            ]
            length = min(max(length, len(start) + rng.choice([0, 1, shapes.block])), self._longest)
        prompt = self._prompts.of_length(length, start=start)
        if rng.random() < 0.1:  # Put in an id that a plugin might take for padding or for the end.
            at = rng.randrange(length)
            prompt = (*prompt[:at], rng.choice([0, *self._prompts.eos]), *prompt[at + 1 :])
        self._recent_prompts = [*self._recent_prompts[-_REMEMBERED_PROMPTS:], prompt]
        return prompt

    def _tokens(self, max_count: int) -> list[int]:
        """Draw token ids. Half are common in text, so that a trained model might pick them."""
        count = self._random.randint(2, max_count)
        common = self._prompts.of_length(count + 1)[1 : count // 2 + 1]
        return sorted(
            {
                *common,
                *(self._random.randrange(self._vocabulary_size) for _ in range(count // 2 + 1)),
            }
        )

    def _letters(self, max_count: int) -> list[str]:
        letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
        return self._random.sample(letters, self._random.randint(1, max_count))

    def _sampling_fields(self, _: int) -> dict[str, Any]:
        rng = self._random
        fields = {
            "temperature": rng.choice([0.05, 0.3, 0.8, 1.0, 1.5, 2.0]),
            "seed": rng.choice([0, rng.getrandbits(31)]),
        }
        options: dict[str, list[Any]] = {
            "top_k": [1, 2, 5, 40, 65, 200],
            "top_p": [0.01, 0.2, 0.9],
            "min_p": [0.1, 0.5, 0.95],
        }
        fields |= {
            name: rng.choice(values) for name, values in options.items() if rng.random() < 0.35
        }
        if rng.random() < 0.2 and self._fuzzing:
            del fields["seed"]
        return fields | ({"n": 2} if rng.random() < 0.1 else {})

    def _penalty_fields(self, _: int) -> dict[str, Any]:
        options = {
            "repetition_penalty": [0.5, 1.3, 2.0],
            "presence_penalty": [-2.0, 1.5],
            "frequency_penalty": [-2.0, -0.8, 1.0],
        }
        names = self._random.sample(sorted(options), self._random.randint(1, 2))
        return {name: self._random.choice(options[name]) for name in names}

    def _bias_fields(self, _: int) -> dict[str, Any]:
        biases: list[float] = self._random.choice([[-100, 2.0, 4.0], [100], [-2.0, 3.0]])
        return {"logit_bias": {token: self._random.choice(biases) for token in self._tokens(30)}}

    def _mask_fields(self, _: int) -> dict[str, Any]:
        if self._random.random() < 0.5:
            return {"allowed_token_ids": self._tokens(12)}
        return {"bad_words": self._letters(40)}

    def _stop_fields(self, max_tokens: int) -> dict[str, Any]:
        rng = self._random
        stops = (
            {"stop": self._letters(12)}
            if rng.random() < 0.4
            else {"stop_token_ids": self._tokens(80)}
        )
        return {
            **stops,
            "ignore_eos": rng.random() < 0.5,
            "min_tokens": rng.choice([0, max_tokens // 2]),
        }
