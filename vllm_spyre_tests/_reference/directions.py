"""A direction is how a model's logits or pooled results move when one module's output is scaled."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from vllm_spyre_tests._records.directions import LOGITS_PER_TOKEN, Direction, Ids
from vllm_spyre_tests._records.expected import Query
from vllm_spyre_tests._reference.routing import Routers, SameRoutes
from vllm_spyre_tests._reference.scales import scaled, scales_of

Forward = Callable[[Sequence[Query]], Iterator[tuple[int, Any]]]
"""A forward pass yields each query's index, with a row of logits per token or one pooled row."""

_SCALE_STEP = 2.0**-9
"""This change of scale is far above float32's own error, and small enough for a linear effect."""
_RANDOM_VECTORS_PER_SAMPLE = 2
_TWIN_DISTANCE = 1e-3
"""Directions that differ by less than this share of their length are twins, and count as one."""


class Directions:
    """The directions of one model.

    A factor scales one module or one attention head. A direction changes one factor or, if it is a
    wider one, the same factor in every layer or expert. `samples` are a few typical queries, each a
    request with its output's tokens.
    """

    def __init__(self, model: Any, heads: int, forward: Forward, samples: Sequence[Query]) -> None:
        self._forward, self._samples = forward, samples
        self._scales = scales_of(model, heads, lambda: list(forward(samples[:1])))
        self._factor_index = {
            d: n for n, d in enumerate(d for s in self._scales for d in s.directions)
        }

    @functools.cached_property
    def listed(self) -> list[Direction]:
        """The model's directions. Of several with the same effect, only the last is kept."""
        directions = list(self._factor_index)
        directions += [wider for wider, numbers in self._factors_of.items() if len(numbers) > 1]
        gradients = (self._members(directions) @ self._random_projections().T).double()
        lengths = gradients.norm(dim=1, keepdim=True)
        is_twin = (torch.cdist(gradients, gradients) <= _TWIN_DISTANCE * lengths) & (lengths > 0)
        kept = []
        for number, direction in enumerate(directions):
            twins = is_twin[number].nonzero()[:, 0].tolist()
            if not any(other > number for other in twins):
                kept.append(direction.but(twins=[directions[other].module for other in twins[:-1]]))
        return kept

    def project(self, query: Query, ids: Ids, vectors: Sequence[Any]) -> list[list[float]]:
        """Return each vector's scalar product with each listed direction, by one backward pass
        each.
        """
        with self._differentiable() as amounts:
            ((_, rows),) = self._forward([query])
            gradients = [_gradient(_columns(rows, ids), torch.tensor(v), amounts) for v in vectors]
        return list((torch.stack(gradients) @ self._listed_members.T).tolist())

    def effects(
        self, queries: Sequence[Query], ids: Sequence[Ids], directions: Sequence[Direction]
    ) -> list[list[list[float]]]:
        """Return, for each direction and query, the change of the results per unit of scale."""

        def results() -> list[Any]:
            found = {index: _columns(rows, ids[index]) for index, rows in self._forward(queries)}
            return [found[index].flatten() for index in range(len(queries))]

        with Routers() as routers:
            exact = results()
        effects = []
        for members in self._members(directions):
            parts = members.split([len(scale.directions) for scale in self._scales])
            amounts = {
                s: _SCALE_STEP * factors
                for s, factors in zip(self._scales, parts, strict=True)
                if factors.any()
            }
            with (
                scaled(amounts),
                SameRoutes(routers) if routers.scores else contextlib.nullcontext(),
            ):
                moved = results()
            effects.append(
                [((a - b) / _SCALE_STEP).tolist() for a, b in zip(moved, exact, strict=True)]
            )
        return effects

    def _random_projections(self) -> Any:
        """Return the scalar products of random vectors with each factor's direction.

        Only twins get the same products, so these stand in for the far longer directions.
        """
        generator, gradients = torch.Generator().manual_seed(0), []
        for query in self._samples:
            with self._differentiable() as amounts:
                ((_, rows),) = self._forward([query])
                if query.tokens:  # The rows are logits, of which only the differences matter.
                    rows = rows.topk(min(LOGITS_PER_TOKEN, rows.shape[1])).values
                    rows = rows - rows.mean(1, keepdim=True)
                for _ in range(_RANDOM_VECTORS_PER_SAMPLE):
                    vector = torch.randn(rows.shape, generator=generator)
                    gradients.append(_gradient(rows, vector, amounts))
        return torch.stack(gradients)

    @contextlib.contextmanager
    def _differentiable(self) -> Iterator[list[Any]]:
        amounts = {s: torch.zeros(len(s.directions), requires_grad=True) for s in self._scales}
        with scaled(amounts):
            yield list(amounts.values())

    def _members(self, directions: Sequence[Direction]) -> Any:
        """Return a row for each direction, with a 1 for each single factor that it changes."""
        members = torch.zeros(len(directions), len(self._factor_index))
        for row, direction in enumerate(directions):
            members[row, self._factors_of[direction.but(twins=())]] = 1
        return members

    @functools.cached_property
    def _listed_members(self) -> Any:
        return self._members(self.listed)

    @functools.cached_property
    def _factors_of(self) -> dict[Direction, list[int]]:
        """The indices of the single factors that each direction scales, the wider ones included."""
        numbers = defaultdict(list)
        for direction, number in self._factor_index.items():
            for covering in dict.fromkeys([direction, *_wider_directions(direction)]):
                numbers[covering].append(number)
        return numbers


def _wider_directions(direction: Direction) -> Iterator[Direction]:
    """Yield the directions that scale the same module in every expert, and in every layer."""
    if direction.layer is None or direction.head is not None:
        return
    stack, layer, inner = direction.module.partition(f".{direction.layer}.")
    inner = re.sub(r"(?<=\.)\d+(?=\.)", "*", inner)  # an expert's number
    yield direction.but(module=stack + layer + inner)
    yield direction.but(module=f"{stack}.*.{inner}", layer=None, is_in_every_layer=True)


def _columns(rows: Any, ids: Ids) -> Any:
    return rows if ids is None else rows.gather(1, torch.tensor(ids))


def _gradient(results: Any, vector: Any, amounts: list[Any]) -> Any:
    """Return the scalar product of `vector` with the derivative of `results` by each factor."""
    found = torch.autograd.grad(
        (results * vector).sum(), amounts, retain_graph=True, materialize_grads=True
    )
    return torch.cat(found)
