"""Find one request's rows in the forward passes that `_vllm/capture.py` saved in an engine.

A row is one token's hidden state. A pass has the token `ids` of all its rows, and its `calls`: the
(signature, input, output) of each part of the model, such as the embedding or a layer's MLP. The
signature only says which part it was.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch


class Captured:
    """The input (`given`) and output (`gave`) of each part of the engine's model, by position.
    `plain` holds the outputs of the same parts in the reference, which is Hugging Face's model.
    """

    def __init__(
        self, passes: Sequence[dict[str, Any]], sequence: Sequence[int], plain: Sequence[Any]
    ) -> None:
        self.given = [torch.zeros_like(state) for state in plain]
        self.gave = [torch.zeros_like(state) for state in plain]
        self.seen = torch.zeros(len(sequence), dtype=torch.bool)
        self.positions = list(range(len(sequence)))
        """The position ids that the engine's model was given."""
        self.keys = [at + 1 for at in self.positions]
        """How many tokens the attention mask let each position see, if there was a mask."""
        for engine_pass in passes:
            # A span is the request's positions that were scheduled in this pass.
            for start, end in engine_pass["spans"]:
                runs = list(_longest_runs(engine_pass["ids"], sequence[start:end]))
                if runs:
                    # Other requests may have the same ids, so take the rows nearest to `plain`.
                    self._copy_rows(
                        engine_pass,
                        min(runs, key=lambda r: _distance(engine_pass, r, plain, start)),
                        start,
                    )

    def _copy_rows(self, engine_pass: dict[str, Any], rows: slice, start: int) -> None:
        places = slice(start, start + rows.stop - rows.start)
        self.seen[places] = True
        for name, values in (("positions", self.positions), ("keys", self.keys)):
            if name in engine_pass:
                values[places] = engine_pass[name][rows]
        for index, (_, given, gave) in enumerate(engine_pass["calls"]):
            self.gave[index][places] = gave[rows]
            if index:  # the embedding gets ids
                self.given[index][places] = given[rows]


def has_a_row_per_id(engine_pass: dict[str, Any]) -> bool:
    """Say whether every part in this pass got and gave a row for each token id."""
    states = [state for _, *both in engine_pass["calls"] for state in both]
    states = states[1:]  # The embedding's input is no hidden state.
    return all(state is not None and len(state) == len(engine_pass["ids"]) for state in states)


def _longest_runs(ids: Sequence[int], tokens: Sequence[int]) -> Iterator[slice]:
    """Return the longest runs of rows whose ids match the start of `tokens`. Only the start may
    match, since the rows after it can be the plugin's padding or a rejected draft.
    """
    lengths = {}
    for row in (row for row, token in enumerate(ids) if tokens and token == tokens[0]):
        pairs = list(zip(ids[row:], tokens, strict=False))
        lengths[row] = next((n for n, (a, b) in enumerate(pairs) if a != b), len(pairs))
    longest = max(lengths.values(), default=0)
    return (slice(row, row + longest) for row, length in lengths.items() if length == longest)


def _distance(engine_pass: dict[str, Any], rows: slice, plain: Sequence[Any], start: int) -> float:
    """Measure how far these rows are from the reference's. The sum is of logarithms, so that the
    parts before a fault count for more than those after it.
    """
    gaps = [
        (gave[rows] - right[start : start + rows.stop - rows.start]).norm()
        for (_, _, gave), right in zip(engine_pass["calls"], plain, strict=True)
    ]
    return float(torch.stack(gaps).nan_to_num(1e9).clamp(1e-9, 1e9).log().sum())
