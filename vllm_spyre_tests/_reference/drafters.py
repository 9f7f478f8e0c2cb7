"""What each of the kit's drafters makes of the tokens that an engine gave."""

import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from vllm_spyre_tests._models import drafters
from vllm_spyre_tests._records.expected import CERTAIN, Query


class Drafters:
    """Those of one model. A token's lead is its logit less the largest of any other token."""

    def __init__(self, model: Any, folder: Path) -> None:
        self._model, self._folder = model, folder

    def leads(self, query: Query) -> dict[int, tuple[float, ...]]:
        """For each of the query's drafts, those of the output's tokens from its position on."""
        assert query.drafter
        ids, first = [*query.request.prompt, *query.tokens], len(query.request.prompt)
        spans = [range(first + at, len(ids))[: drafters.LENGTH] for at in query.drafts]
        method = {"ngram": _by_ngrams, "draft_model": self._by_a_model, "eagle": self._by_a_head}
        with torch.no_grad():
            return dict(zip(query.drafts, method[query.drafter](ids, spans), strict=True))

    def _by_a_model(self, ids: list[int], spans: list[range]) -> Iterator[tuple[float, ...]]:
        rows = self._draft_model(torch.tensor([ids]), use_cache=False).logits[0]
        return (tuple(_lead(rows[at - 1], ids[at]) for at in span) for span in spans)

    def _by_a_head(self, ids: list[int], spans: list[range]) -> Iterator[tuple[float, ...]]:
        """Each token goes in with the state before it: the model's, or inside a draft the head's."""
        (layers, mix), tokens = self._head, torch.tensor([ids])
        embedded = self._model.get_input_embeddings()(tokens)[0]
        of_the_model = self._model.model(tokens, use_cache=False).last_hidden_state[0]
        for span in spans:
            states, leads = of_the_model[: span.start - 1], []
            for at in span:
                mixed = torch.cat([embedded[1:at], states], 1) @ mix.T
                own = layers(inputs_embeds=mixed[None], use_cache=False).last_hidden_state[0, -1:]
                states = torch.cat([states, own])
                # It has no last norm. With one, its leads are on the scale of the model's limits.
                leads.append(_lead(self._model.lm_head(own[0] / own.std()), ids[at]))
            yield tuple(leads)

    @functools.cached_property
    def _draft_model(self) -> Any:
        """It shares the model's weights."""
        config = transformers.AutoConfig.from_pretrained(drafters.draft_model(self._folder))
        return type(self._model).from_pretrained(
            None,
            config=config,
            state_dict=self._model.state_dict(),
            torch_dtype=torch.float32,
            attn_implementation=self._model.config._attn_implementation,  # noqa: SLF001
        )

    @functools.cached_property
    def _head(self) -> tuple[Any, torch.Tensor]:
        weights = load_file(drafters.eagle_head(self._folder) / "model.safetensors")
        mix, layers = weights.pop("fc.weight"), transformers.LlamaModel(self._model.config).eval()
        layers.embed_tokens = layers.norm = layers.layers[0].input_layernorm = torch.nn.Identity()
        layers.load_state_dict(weights)
        return layers, mix


def _lead(logits: torch.Tensor, token: int) -> float:
    return float(logits[token] - logits.index_fill(0, torch.tensor(token), -math.inf).max())


def _by_ngrams(ids: list[int], spans: list[range]) -> Iterator[tuple[float, ...]]:
    """If the longest n-gram has come several times, a draft may go on from any of them."""
    for span in spans:
        drafts, leads = _continuations(ids[: span.start]), []
        for offset, at in enumerate(span[: min(map(len, drafts), default=0)]):
            right = [draft for draft in drafts if draft[offset] == ids[at]]
            leads.append(-CERTAIN if not right else CERTAIN if right == drafts else 0.0)
            drafts = right
        yield tuple(leads)


def _continuations(ids: Sequence[int]) -> list[Sequence[int]]:
    for size in range(drafters.LENGTH, 0, -1):
        if ends := [end for end in range(size, len(ids)) if ids[end - size : end] == ids[-size:]]:
            return [ids[end : end + drafters.LENGTH] for end in ends]
    return []
