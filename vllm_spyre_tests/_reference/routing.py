"""Record and steer which experts a model's routers choose.

Where two experts nearly tie, rounding may pick either, and that moves a token's logits a long way.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_ERROR_GAIN = 6.0
"""The rounding error of a router's scores is multiplied by this. A near tie that an engine flips
once in a long run then flips often, even in the few forward passes that measure rounding.
"""


class Routers(TorchFunctionMode):  # type: ignore[misc]  # torch is not read for its types
    """A torch mode that records the scores from which each `topk` of a pass chooses."""

    def __init__(self) -> None:
        self.scores: list[torch.Tensor] = []

    def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call in (torch.topk, torch.Tensor.topk) and args:
            return self._choose(*args, **kwargs or {})
        return call(*args, **kwargs or {})

    def _choose(self, scores: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.scores.append(scores.clone())
        return scores.topk(*args, **kwargs)


class FlippingTies(Routers):
    """A mode for rounded passes over the tokens of the unrounded pass `exact`. Experts are chosen
    with `_ERROR_GAIN` times the rounding error, but the scores that are returned are unchanged.
    """

    def __init__(self, exact: Routers) -> None:
        self._exact: Iterator[torch.Tensor] = itertools.cycle(exact.scores)

    def _choose(self, scores: torch.Tensor, k: int, dim: int = -1, **kwargs: Any) -> Any:
        exact = next(self._exact)
        passes_in_the_batch = len(scores) // len(exact)
        error = scores - torch.cat([exact] * passes_in_the_batch)
        chosen = (
            (scores + (_ERROR_GAIN - 1) * error.nan_to_num(0, 0, 0)).topk(k, dim, **kwargs).indices
        )
        return torch.return_types.topk((scores.gather(dim, chosen), chosen))


class SameRoutes(Routers):
    """A mode for another pass over the same tokens, in which each router chooses as in `first`."""

    def __init__(self, first: Routers) -> None:
        self._first: Iterator[torch.Tensor] = iter(first.scores)

    def _choose(self, scores: torch.Tensor, k: int, dim: int = -1, **kwargs: Any) -> Any:
        chosen = next(self._first).topk(k, dim, **kwargs).indices
        return torch.return_types.topk((scores.gather(dim, chosen), chosen))
