"""Where two experts nearly tie, rounding may pick either, and that moves a token's logits by far."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_REACH = 6.0
"""So that a tie which an engine turns once in a long run turns in many of a few passes."""


class Routers(TorchFunctionMode):  # type: ignore[misc]  # torch is not read for its types
    """Notes the scores from which each `topk` of a pass chooses."""

    def __init__(self) -> None:
        self.scores: list[torch.Tensor] = []

    def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call in (torch.topk, torch.Tensor.topk) and args:
            return self._choose(*args, **kwargs or {})
        return call(*args, **kwargs or {})

    def _choose(self, scores: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.scores.append(scores.clone())
        return scores.topk(*args, **kwargs)


class TurningTies(Routers):
    """For rounded passes of the same tokens. Only the choice of experts sees a larger error."""

    def __init__(self, exact: Routers) -> None:
        self._exact: Iterator[torch.Tensor] = itertools.cycle(exact.scores)

    def _choose(self, scores: torch.Tensor, k: int, dim: int = -1, **kwargs: Any) -> Any:
        exact = next(self._exact)
        error = scores - torch.cat([exact] * (len(scores) // len(exact)))  # passes share a batch
        chosen = (scores + (_REACH - 1) * error.nan_to_num(0, 0, 0)).topk(k, dim, **kwargs).indices
        return torch.return_types.topk((scores.gather(dim, chosen), chosen))


class SameRoutes(Routers):
    """For another pass over the same tokens, in which each router chooses as it did in the first."""

    def __init__(self, first: Routers) -> None:
        self._first: Iterator[torch.Tensor] = iter(first.scores)

    def _choose(self, scores: torch.Tensor, k: int, dim: int = -1, **kwargs: Any) -> Any:
        chosen = next(self._first).topk(k, dim, **kwargs).indices
        return torch.return_types.topk((scores.gather(dim, chosen), chosen))
