"""The trials of the sampling settings. A trial is a request whose answer one setting changes.

The engine first answers a few plain requests, the baselines. A trial is built from those answers,
so it has an effect on any model: it bans what the model wanted to say, or picks the prompt where a
penalty tips a tie.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pytest

from vllm_spyre_tests import Engine, Output, Prompts, Request
from vllm_spyre_tests.suite._inputs import SHORT

TOKENS = 16
_BASELINES = 8
_MAX_BAD_WORDS, _MAX_STOP_IDS = 64, 120
"""vLLM takes 128 bad words, counting each with and without a space, and 128 stop ids with EOS."""
_HOT = {"temperature": 2.0, "seed": 20}


@dataclass(frozen=True)
class Trial:
    """A request that shows one setting at work."""

    request: Request
    without: Request
    """This is `request` without the setting."""
    rival: dict[str, Any]
    """These fields give the setting another value, for another request in the batch."""


class Trials:
    """The builder of trials. Each public method builds one, and its name goes into a test's id."""

    def __init__(self, engine: Engine, prompts: Prompts) -> None:
        self._prompts = prompts = prompts.reseeded("trials")
        requests = [Request(prompts.of_length(SHORT), max_tokens=TOKENS) for _ in range(_BASELINES)]
        requests[-1] = requests[-1].but(prompt=requests[-1].prompt[-3:] * 4)  # it invites repeats
        baseline = engine.baseline(requests)
        self._baselines = [(request, baseline[index]) for index, request in enumerate(requests)]
        self._plain, self._answer = self._baselines[0]

    def top_k(self) -> Trial:
        return _trial(self._plain.but(**_HOT), {"top_k": 9}, top_k=2)

    def temperature(self) -> Trial:
        return _trial(
            self._plain.but(temperature=0.6, seed=20), {"temperature": 1.1}, temperature=2.0
        )

    def seed(self) -> Trial:
        return _trial(self._plain.but(**_HOT), {"seed": 2**40 + 7}, seed=0)

    def top_p(self) -> Trial:
        return _trial(self._plain.but(**_HOT), {"top_p": 0.7}, top_p=0.15)

    def min_p(self) -> Trial:
        return _trial(self._plain.but(**_HOT), {"min_p": 0.1}, min_p=0.5)

    def cut_offs(self) -> Trial:
        return _trial(
            self._plain.but(**_HOT), {"top_k": 40, "top_p": 0.9}, top_k=12, top_p=0.6, min_p=0.2
        )

    def n(self) -> Trial:
        return _trial(self._plain.but(**_HOT), {"seed": 3}, n=3)

    def repetition_penalty(self) -> Trial:
        def repeats(request: Request, output: Output) -> int:
            tokens = output.tokens
            return sum(token in (*request.prompt, *tokens[:n]) for n, token in enumerate(tokens))

        return _trial(self._best(repeats), {"repetition_penalty": 0.6}, repetition_penalty=2.0)

    def presence_penalty(self) -> Trial:
        return self._penalty("presence_penalty")

    def frequency_penalty(self) -> Trial:
        return self._penalty("frequency_penalty")

    def penalties(self) -> Trial:
        """A penalty below 1 invites repeats, so token counts and the penalties' order matter."""
        given = {"repetition_penalty": 0.5, "presence_penalty": 1.5, "frequency_penalty": 0.7}
        return _trial(
            self._plain.but(temperature=0.7, seed=20), {"frequency_penalty": -1.0}, **given
        )

    def logit_bias(self) -> Trial:
        """Biases are small, so their size matters, and on many tokens, so every step has one."""
        liked = self._favoured_tokens()
        bias = {token: 2.5 if n % 2 else -1.5 for n, token in enumerate(liked)}
        bias[self._answer.tokens[0]] = -100
        return _trial(self._plain, {"logit_bias": {liked[1]: 100}}, logit_bias=bias)

    def allowed_token_ids(self) -> Trial:
        others = [token for token in self._favoured_tokens() if token not in self._answer.tokens]
        return _trial(self._plain, {"allowed_token_ids": others[5:8]}, allowed_token_ids=others[:5])

    def bad_words(self) -> Trial:
        """Ban the words that the model favours, on a prompt whose answer starts with one."""

        def hits(_: Request, output: Output) -> int:
            banned = [bool(self._word(token)) for token in output.tokens]
            return sum(banned) + (TOKENS if banned[0] else 0)

        words = list(
            {word: None for token in self._favoured_tokens() if (word := self._word(token))}
        )
        return _trial(self._best(hits), {"bad_words": words[:2]}, bad_words=words[:_MAX_BAD_WORDS])

    def bad_phrase(self) -> Trial:
        """Ban a two-token phrase, last in `bad_words`. Only its second token is ever masked."""
        request, _, phrase = self._latest(self._phrases())
        return _trial(request, {"bad_words": [phrase + phrase]}, bad_words=[phrase * 3, phrase])

    def stop(self) -> Trial:
        request, _, phrase = self._latest(self._phrases())
        return _trial(request, {"stop": [phrase * 3]}, stop=["\0never\0", phrase])

    def stop_token_ids(self) -> Trial:
        request, _, token = self._latest(
            (request, position, token)
            for request, output in self._baselines
            for position, token in enumerate(output.tokens)
            if token not in output.tokens[:position]
        )
        return _trial(
            request, {"stop_token_ids": [self._favoured_tokens()[-1]]}, stop_token_ids=[token]
        )

    def min_tokens(self) -> Trial:
        """Make the likely tokens stop ids, so they are masked at every step up to the minimum."""
        stops = self._favoured_tokens()[:_MAX_STOP_IDS]
        rival = {"min_tokens": 3, "stop_token_ids": stops[:20]}
        return _trial(self._plain.but(stop_token_ids=stops), rival, min_tokens=TOKENS - 4)

    def min_tokens_eos(self) -> Trial:
        """Bias the model to say only EOS, so that the answer ends exactly at the minimum."""
        if not self._prompts.eos:
            pytest.skip("the model has no EOS token")
        eager = {"ignore_eos": False, "logit_bias": {self._prompts.eos[0]: 100}}
        return _trial(self._plain.but(**eager), eager | {"min_tokens": 3}, min_tokens=TOKENS - 4)

    def _best(self, score: Callable[[Request, Output], float]) -> Request:
        """Return the baseline request with the highest score, or skip if none scores above 0."""
        request, output = max(self._baselines, key=lambda baseline: score(*baseline))
        if score(request, output) <= 0:
            pytest.skip("none of the model's answers gives this setting anything to change")
        return request

    def _penalty(self, name: str) -> Trial:
        """Choose the prompt and the penalty, 2 or -2, that would overturn most baseline tokens."""

        def changes(output: Output, penalty: float) -> int:
            count = 0
            for position, logprobs in enumerate(output.logprobs or ()):
                seen = Counter(output.tokens[:position])
                times = {t: seen[t] if name == "frequency_penalty" else t in seen for t in logprobs}
                scores = {t: logprob - penalty * times[t] for t, logprob in logprobs.items()}
                count += max(scores.values()) > scores[output.tokens[position]] + 0.3
            return count

        penalty = max((2.0, -2.0), key=lambda p: max(changes(out, p) for _, out in self._baselines))
        request = self._best(lambda _, output: changes(output, penalty))
        return _trial(request, {name: -penalty}, **{name: penalty})

    def _favoured_tokens(self) -> list[int]:
        """Return the tokens that the model favours, starting with its first answer."""
        said = [token for _, output in self._baselines for token in output.tokens]
        near = [token for step in self._answer.logprobs or () for token in list(step)[:5]]
        return [
            t for t in dict.fromkeys([*said[:TOKENS], *near, *said]) if t not in self._prompts.eos
        ]

    def _word(self, *tokens: int) -> str | None:
        """Return the bad word that bans exactly these tokens, if there is one."""
        text = self._prompts.decode(tokens, skip_special=True)
        if not (word := text.lstrip()) or not word.isprintable():
            return None
        spelled = self._prompts.encode(text, special=False)
        bare = self._prompts.encode(word, special=False)
        return (
            word
            if spelled == tokens and len(bare) == len(tokens) and text in (word, f" {word}")
            else None
        )

    def _phrases(self) -> Iterator[tuple[Request, int, str]]:
        """Yield each two-token phrase of the answers where it first ends, with request and
        position.
        """
        for request, output in self._baselines:
            for position in range(1, len(output.tokens)):
                phrase = self._word(*output.tokens[position - 1 : position + 1])
                if phrase and phrase not in self._prompts.decode(output.tokens[:position]):
                    yield request, position, phrase

    def _latest(self, places: Iterator[tuple[Request, int, Any]]) -> tuple[Request, int, Any]:
        """Pick the (request, position, value) that comes latest, short of the answer's end.

        The setting must then last while other requests leave the batch.
        """
        early_enough = [(request, at, value) for request, at, value in places if at < TOKENS - 2]
        if not early_enough:
            pytest.skip("none of the model's answers gives this setting anything to change")
        return max(early_enough, key=lambda place: place[1])


NAMES = [name for name in vars(Trials) if not name.startswith("_")]


def _trial(without: Request, rival: dict[str, Any], **setting: Any) -> Trial:
    shared = {name: without.settings[name] for name in _HOT if name in without.settings}
    return Trial(without.but(**setting), without, shared | rival)
