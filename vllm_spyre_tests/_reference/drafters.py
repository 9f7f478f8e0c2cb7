"""How strongly each of the kit's speculative drafters would propose the tokens of an output."""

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
    """The drafters of one model. A token's lead is its logit less the largest other logit, so the
    drafter proposes a token whose lead is positive.
    """

    def __init__(self, model: Any, folder: Path) -> None:
        self._model, self._folder = model, folder

    def leads(self, query: Query) -> dict[int, tuple[float, ...]]:
        """Map each position at which a draft begins to the leads of the tokens that it covers."""
        assert query.drafter
        ids, first = [*query.request.prompt, *query.tokens], len(query.request.prompt)
        spans = [range(first + at, len(ids))[: drafters.LENGTH] for at in query.drafts]
        method = {
            "ngram": _ngram_leads,
            "draft_model": self._draft_model_leads,
            "eagle": self._eagle_leads,
        }
        with torch.no_grad():
            return dict(zip(query.drafts, method[query.drafter](ids, spans), strict=True))

    def _draft_model_leads(self, ids: list[int], spans: list[range]) -> Iterator[tuple[float, ...]]:
        rows = self._draft_model(torch.tensor([ids]), use_cache=False).logits[0]
        return (tuple(_lead(rows[at - 1], ids[at]) for at in span) for span in spans)

    def _eagle_leads(self, ids: list[int], spans: list[range]) -> Iterator[tuple[float, ...]]:
        """Run the EAGLE head. Each token goes in with the hidden state before it. That is the
        target model's for a draft's first token, and the head's own for the later ones.
        """
        (layers, fc_weight), tokens = self._eagle_head, torch.tensor([ids])
        embedded = self._model.get_input_embeddings()(tokens)[0]
        target_states = self._model.model(tokens, use_cache=False).last_hidden_state[0]
        for span in spans:
            states, leads = target_states[: span.start - 1], []
            for at in span:
                mixed = torch.cat([embedded[1:at], states], 1) @ fc_weight.T
                state = layers(inputs_embeds=mixed[None], use_cache=False).last_hidden_state[0, -1:]
                states = torch.cat([states, state])
                # The head has no last norm. Adding one scales its leads like the target's logits.
                leads.append(_lead(self._model.lm_head(state[0] / state.std()), ids[at]))
            yield tuple(leads)

    @functools.cached_property
    def _draft_model(self) -> Any:
        """The draft model, which shares the target model's weights."""
        config = transformers.AutoConfig.from_pretrained(drafters.draft_model(self._folder))
        return type(self._model).from_pretrained(
            None,
            config=config,
            state_dict=self._model.state_dict(),
            torch_dtype=torch.float32,
            attn_implementation=self._model.config._attn_implementation,  # noqa: SLF001
        )

    @functools.cached_property
    def _eagle_head(self) -> tuple[Any, torch.Tensor]:
        weights = load_file(drafters.eagle_head(self._folder) / "model.safetensors")
        fc_weight = weights.pop("fc.weight")
        layers = transformers.LlamaModel(self._model.config).eval()
        layers.embed_tokens = layers.norm = layers.layers[0].input_layernorm = torch.nn.Identity()
        layers.load_state_dict(weights)
        return layers, fc_weight


def _lead(logits: torch.Tensor, token: int) -> float:
    return float(logits[token] - logits.index_fill(0, torch.tensor(token), -math.inf).max())


def _ngram_leads(ids: list[int], spans: list[range]) -> Iterator[tuple[float, ...]]:
    """Yield the leads of the n-gram drafter. If the longest n-gram has come several times, a draft
    may go on from any of them, so the lead is 0 where they disagree on the output's token. Where
    they agree it is `CERTAIN` or `-CERTAIN`, which no rounding overturns.
    """
    for span in spans:
        drafts, leads = _continuations(ids[: span.start]), []
        for offset, at in enumerate(span[: min(map(len, drafts), default=0)]):
            right = [draft for draft in drafts if draft[offset] == ids[at]]
            leads.append(-CERTAIN if not right else CERTAIN if right == drafts else 0.0)
            drafts = right
        yield tuple(leads)


def _continuations(ids: Sequence[int]) -> list[Sequence[int]]:
    """Return what followed each earlier occurrence of the longest n-gram that ends `ids`."""
    for size in range(drafters.LENGTH, 0, -1):
        if ends := [end for end in range(size, len(ids)) if ids[end - size : end] == ids[-size:]]:
            return [ids[end : end + drafters.LENGTH] for end in ends]
    return []
