"""Reduce a row of logits over the whole vocabulary to the few numbers that the judge needs.

The shortlist does not depend on the limits on errors, so changing a limit needs no forward pass.
"""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_spyre_tests._records.expected import TAIL_WIDTH, TOP, Expected, ExpectedToken, Query
from vllm_spyre_tests._reference.grammar import Grammar
from vllm_spyre_tests._reference.text import Text

_LISTED_WHEN_SAMPLING = 300
"""A sampled token lists this many ids, besides those whose logit a sampling setting changes."""
_MAX_TOP_K = 2000
_EXTRA_LEGAL_TOKENS = 3
_DECIMALS = 7
Floats = NDArray[np.float64]
Ids = NDArray[np.intp]


def shortlist(query: Query, logits: torch.Tensor, text: Text) -> Expected:
    """Return the `Expected` for a query, from its logits with one row for each generated token."""
    request = query.request
    bad_words = [tokens for word in request.bad_words for tokens in text.spellings(word)]
    pieces, about_the_text = text.pieces(query)
    grammar = Grammar(request.constraint, "".join(pieces)) if request.constraint else None
    seed_noise = _seed_noise(query)
    touched = {*request.logit_bias, *request.allowed_token_ids, *(word[-1] for word in bad_words)}
    if request.thinking_tags:
        touched |= set(request.thinking_tags[1])
    if request.min_tokens or grammar:
        touched |= {*text.vocabulary.eos, *request.stop_token_ids}
    if request.repetition_penalty != 1:
        touched |= set(request.prompt)
    penalised = {"repetition_penalty", "presence_penalty", "frequency_penalty"} & {
        *request.settings
    }

    tokens = []
    for position, token in enumerate(query.tokens):
        row = logits[position].double()
        normaliser = float(row.logsumexp(0))
        logprobs = row.numpy() - normaliser
        listed = {token, *(t for t in touched if t < len(row))}
        if position < len(query.reported):
            listed.update(query.reported[position])
        if penalised:
            listed.update(query.tokens[:position])

        # The tokens that no setting touches keep their order, so only their likeliest can win.
        count = max(TOP, request.logprobs or 0)
        if request.temperature:
            count = max(count, _LISTED_WHEN_SAMPLING, min(request.top_k, _MAX_TOP_K) + 1)
        wanted = len(row) if request.temperature or grammar else min(len(row), count + len(listed))
        order = row.topk(wanted).indices.numpy()
        others = order[~np.isin(order, list(listed))]
        listed.update(others[:count].tolist())

        noise = seed_noise(len(row)) if seed_noise else None
        if noise is not None:
            listed.update(_possible_winners(others, logprobs / request.temperature - noise))
        legal: list[int] = []
        # A piece is the text that a token completes, so it is empty inside a multi-byte character.
        between_characters = position == 0 or pieces[position - 1]
        ended = set(query.tokens[:position]) & set(text.vocabulary.eos)
        if grammar and between_characters and not ended:
            legal = _legal(grammar, "".join(pieces[:position]), listed, others, text)
            listed.update(legal)

        ids = sorted(listed, key=lambda t: -logprobs[t])
        rest = logprobs[others[~np.isin(others, ids)]] if request.temperature else np.empty(0)
        tokens.append(
            ExpectedToken(
                logprobs=dict(zip(ids, logprobs[ids].round(_DECIMALS).tolist(), strict=True)),
                normaliser=normaliser,
                tail=grouped_tail(rest),
                seed_noise=() if noise is None else tuple(noise[ids].round(_DECIMALS).tolist()),
                legal=tuple(legal),
                piece=pieces[position],
            )
        )
    return about_the_text.but(tokens=tokens, bad_words=bad_words)


def _seed_noise(query: Query) -> Callable[[int], Floats] | None:
    """Return a function that gives the log of the sampler's next row of exponential noise, if the
    seed predicts the engine's draws.
    """
    seed = query.request.seed_of(query.sample)
    if seed is None or not (query.replay_seed and query.request.temperature):
        return None
    generator = torch.Generator().manual_seed(seed)
    return lambda size: np.log(torch.empty(size).exponential_(generator=generator).double().numpy())


def _possible_winners(order: Ids, scores: Floats) -> list[int]:
    """Return the tokens whose score with the seed's noise beats that of all likelier ones. The
    sampler draws one of these, wherever top-k, top-p or min-p cuts `order` off.
    """
    ranked = scores[order]
    return list(order[ranked >= np.maximum.accumulate(ranked)].tolist())


def _legal(grammar: Grammar, done: str, listed: set[int], others: Ids, text: Text) -> list[int]:
    """Return the listed tokens that the grammar allows after the text `done`, and the likeliest few
    of the rest that it allows. Only tokens that start with printable ASCII are tried.
    """
    starts = {chr(code) for code in range(32, 127) if grammar.allows(done, chr(code))}
    pieces = text.token_pieces

    def legal(token: int) -> bool:
        piece = pieces[token] if token < len(pieces) else ""
        return piece[:1] in starts and grammar.allows(done, piece)

    found = [
        *filter(legal, listed),
        *itertools.islice(filter(legal, others.tolist()), _EXTRA_LEGAL_TOKENS),
    ]
    if grammar.may_end(done):
        found += text.vocabulary.eos[:1]
    return sorted(set(found))


def grouped_tail(logprobs: Floats) -> tuple[tuple[float, int], ...]:
    """Group logprobs into ranges of `TAIL_WIDTH`, and return each group's mean and size."""
    logprobs = logprobs[np.isfinite(logprobs)]
    _, groups, sizes = np.unique(logprobs // TAIL_WIDTH, return_inverse=True, return_counts=True)
    means = np.bincount(groups, logprobs) / sizes
    return tuple(zip(means.round(_DECIMALS).tolist(), sizes.tolist(), strict=True))
