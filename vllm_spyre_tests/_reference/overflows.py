"""Find the values in Hugging Face's model, which runs in float32, that float16 cannot hold.

A large value alone proves nothing, since an engine may keep it in float32. So each function that
gets the engine's hidden states also requires the marks of an overflow there, at the same positions.
A part is a norm, an attention or an MLP, and a row is the hidden state at one position.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from vllm_spyre_tests._models.parts import ModelPart, has_weights
from vllm_spyre_tests._records.locations import FLOAT16_MAX, Overflow
from vllm_spyre_tests._reference.captured import Captured

_NEARLY = 0.99 * FLOAT16_MAX
"""Rounding may take a value of this size past the end of float16."""
_QUERIES_AT_ONCE = 128

Sizes = dict[str, Any]
"""The words for a value map to its largest magnitude in each row, in the order of computation."""


@contextlib.contextmanager
def noting_sizes(model: Any, part: Any) -> Iterator[Sizes]:
    """Note what goes into and comes out of each module inside `part`, and its attention scores."""
    sizes: Sizes = {}
    names = {module: name for name, module in model.named_modules()}
    scores = _Scores(sizes, f"the product of a query and a key in {names[part]}")

    def note(module: Any, args: Any, result: Any) -> None:
        for side, values in (("input", args[:1]), ("output", result)):
            if (value := _first_float_tensor(values)) is not None:
                # In a model's own passes the first dimension is a batch of one.
                rows = value[0] if value.dim() > 2 else value
                sizes[f"the {side} of {names[module]}"] = rows.abs().reshape(len(rows), -1).amax(1)

    def watch(is_inside: bool, *_: Any) -> None:
        scores.is_watching = is_inside

    with contextlib.ExitStack() as hooks:
        for module in part.modules():
            hooks.enter_context(module.register_forward_hook(note))
        hooks.enter_context(part.register_forward_pre_hook(functools.partial(watch, True)))
        hooks.enter_context(part.register_forward_hook(functools.partial(watch, False)))
        hooks.enter_context(scores)
        yield sizes


class _Scores(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """This notes the unscaled scores of causal attention, which no module returns."""

    def __init__(self, sizes: Sizes, what: str) -> None:
        self._sizes, self._what, self.is_watching = sizes, what, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = func is torch.nn.functional.scaled_dot_product_attention
        if self.is_watching and is_attention and len(args) > 1:
            queries, keys = args[0][0], args[1][0]  # by head, position and channel
            keys = keys.repeat_interleave(len(queries) // len(keys), 0)
            self._sizes[self._what] = torch.cat(
                [
                    (some @ keys.mT).abs().amax(0).tril(number * _QUERIES_AT_ONCE).amax(1)
                    for number, some in enumerate(queries.split(_QUERIES_AT_ONCE, 1))
                ]
            )
        return func(*args, **(kwargs or {}))


def in_a_part(part: ModelPart, sizes: Sizes, engine: Captured, index: int) -> Overflow | None:
    """Return the overflow in the part with this index, whose values in the reference have `sizes`."""
    given, gave, seen = engine.given[index], engine.gave[index], engine.seen
    if part.kind == "norm" and (overflow := _in_squares(part, given, gave, seen)):
        return overflow
    # Attention and mixers pass one position's inf on to others.
    spreads = part.kind in ("attention", "mixer")
    return _explaining(_has_overflowed(gave) & seen, sizes, spreads)


def in_the_residual(right: Any, got: Any, seen: Any) -> Overflow | None:
    """Return the overflow in the hidden state that one part hands to the next."""
    sizes = {"the residual stream": right.abs().amax(1)}
    return _explaining(_has_overflowed(got) & seen, sizes)


def in_the_head(
    sizes: Sizes, reported: Sequence[Mapping[int, float]], length: int
) -> Overflow | None:
    """Return the overflow in the logits. `reported` has the engine's logprobs at the last rows."""
    if not reported:
        return None
    is_nan = torch.tensor([any(map(math.isnan, table.values())) for table in reported])
    overflow = _explaining(is_nan, {what: size[-len(reported) :] for what, size in sizes.items()})
    return overflow and overflow.but(position=length - len(reported) + (overflow.position or 0))


def first_in(model: Any, forward: Callable[[], object]) -> Overflow | None:
    """Return the first output of a module with weights that is too large, while `forward` runs."""
    found: list[Overflow] = []

    def note(name: str, _: Any, __: Any, result: Any) -> None:
        value = _first_float_tensor(result)
        if not found and value is not None and (size := float(value.abs().max())) > FLOAT16_MAX:
            found.append(Overflow(what=f"the output of {name or 'the model'}", size=size))

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            # A module without weights may make a mask, whose values are huge on purpose.
            if has_weights(module):
                hooks.enter_context(module.register_forward_hook(functools.partial(note, name)))
        forward()
    return next(iter(found), None)


def _in_squares(part: ModelPart, given: Any, gave: Any, seen: Any) -> Overflow | None:
    """A norm that divides by inf gives what it would give for zeros, which is zeros or its bias."""
    blank = part.module(torch.zeros_like(given))
    is_blank = torch.isclose(gave, blank, rtol=2**-10, atol=0).all(1) & given.any(1) & seen
    sizes = {"the sum of the squares of this norm's input": given.square().sum(1)}
    overflow = _explaining(is_blank, sizes)
    return overflow and overflow.but(in_a_norm=True)


def _explaining(marked: Any, sizes: Sizes, spreads: bool = False) -> Overflow | None:
    """Return the first value that is too large in a row that the engine has `marked`.

    Unless an overflow `spreads` between rows, every marked row must have such a value.
    """
    sizes = {what: size for what, size in sizes.items() if size.shape == marked.shape}
    if not sizes:
        return None
    largest = torch.stack([*sizes.values()]).nan_to_num(0).amax(0)
    if not spreads and (marked & (largest < _NEARLY)).any():
        return None
    for position in (marked & (largest > FLOAT16_MAX)).nonzero()[:, 0].tolist():
        what = next(what for what, size in sizes.items() if size[position] > FLOAT16_MAX)
        return Overflow(what=what, size=float(sizes[what][position]), position=position)
    return None


def _has_overflowed(state: Any) -> Any:
    """Say of each row whether it has NaN, inf or the largest float16, at which some devices stop."""
    return (~state.isfinite() | (state.abs() == FLOAT16_MAX)).any(1)


def _first_float_tensor(values: Any) -> Any:
    listed = values if isinstance(values, tuple | list) else [values]
    tensors = (value for value in listed if isinstance(value, torch.Tensor))
    return next((t for t in tensors if t.is_floating_point() and t.dim() > 1 and t.numel()), None)
