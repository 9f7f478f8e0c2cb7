"""Compare each part of an engine's model alone, so that no error piles up.

The reference, Hugging Face's model, runs with each part's input overwritten by the engine's. What a
part (such as a norm, an attention or an MLP) then gives differs only by its own fault. Its noise is
how far that output moves when the reference rounds at random to the engine's precision. A stage is
a part, or the code between two parts. Its shares are its errors divided by its limit.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from vllm_spyre_tests._base.terms import FRACTION_BITS, Precision
from vllm_spyre_tests._models.parts import ModelPart, parts_of, states_in
from vllm_spyre_tests._records.expected import TOP
from vllm_spyre_tests._records.locations import Comparison, Overflow, Part, Stage
from vllm_spyre_tests._reference import overflows
from vllm_spyre_tests._reference.captured import Captured, has_a_row_per_id
from vllm_spyre_tests._reference.rounding import nudged_rotary_frequencies, rounding_at_random
from vllm_spyre_tests._reference.routing import Routers

_NOISE_FACTOR, _NOISY_PASSES = 5.0, 4
"""A limit is this factor times the worst noise in this many passes. docs/measurements.md says how
close right engines come to it.
"""
_MIN_STATE_NOISE, _MIN_LOGPROB_NOISE = 1e-5, 1e-4
"""The least noise that is assumed in a hidden state, relative to its norm, and in a logprob."""
_TIE_FRACTION = 0.2
"""Below float32, this fraction of the positions, plus 2, may go to another expert by a near tie."""
_RESCALED_GAP = 0.3
"""A part's output that is this far off at every position, and right again by the next part, is no
fault. The engine only applies a scale in another place.
"""


@dataclass
class _Pass:
    """Each part's input (`given`) and output (`gave`) in the reference, before any overwriting."""

    parts: list[ModelPart] = field(default_factory=list)
    given: list[Any] = field(default_factory=list)
    gave: list[Any] = field(default_factory=list)
    logprobs: Any = None


class Stages:
    """The comparison of one sequence. `forward` runs the reference on `sequence`, and returns the
    logits of its last positions.
    """

    def __init__(
        self, model: Any, forward: Callable[[], Any], sequence: Sequence[int], precision: Precision
    ) -> None:
        self._model, self._forward, self._sequence = model, forward, sequence
        self._precision = precision
        self._parts = parts_of(model)
        self._may_flip_ties = False

    def compare(self, path: Path, reported: Sequence[Mapping[int, float]]) -> Comparison:
        """Compare the engine's saved hidden states in `path` with the reference. `reported` holds
        the engine's raw logprobs at the last positions, or is empty.
        """
        stored = torch.load(path, weights_only=True)
        with Routers() as routers:
            plain = self._run(None)
        self._may_flip_ties = bool(routers.scores) and self._precision != "float32"
        if obstacle := stored["obstacle"] or _mismatch(stored["passes"], plain):
            return Comparison(obstacle=obstacle)
        engine = Captured(stored["passes"], self._sequence, plain.gave)
        stages = list(self._stages(engine, reported))
        unseen = (~engine.seen).nonzero()[:, 0].tolist()
        window = getattr(self._model.config.get_text_config(), "sliding_window", None)
        # A right causal mask lets position `at` see `at + 1` keys, until the window is full.
        masked = {at: n for at, n in enumerate(engine.keys[:window]) if n != at + 1}
        comparison = Comparison(stages=tuple(stages), unseen=unseen, masked=masked)
        wrong = next((stage for stage in stages if stage.first_wrong is not None), None)
        if wrong and self._precision == "float16":
            comparison = comparison.but(
                overflow=self._overflow(engine, stages.index(wrong), plain.parts, reported)
            )
        if (
            wrong
            and wrong.part == "attention"
            and (moved := _first_shifted_position(engine)) is not None
        ):
            # The position ids are to blame if the error goes when the reference gets them too.
            with self._at_positions(engine.positions):
                again = list(self._stages(engine, reported))[stages.index(wrong)]
            if again.first_wrong is None:
                return comparison.but(given_position=(moved, engine.positions[moved]))
        return comparison

    def _overflow(
        self,
        engine: Captured,
        stage: int,
        parts: Sequence[ModelPart],
        reported: Sequence[Mapping[int, float]],
    ) -> Overflow | None:
        """Return the value that overflowed in the stage with this index, if both models show it."""
        index, is_after_the_part = divmod(stage, 2)
        if not is_after_the_part:
            with overflows.noting_sizes(self._model, parts[index].module) as sizes:
                self._run(engine)
            return overflows.in_a_part(parts[index], sizes, engine, index)
        if index + 1 < len(parts):
            right = self._run(engine).given[index + 1]
            return overflows.in_the_residual(right, engine.given[index + 1], engine.seen)
        with overflows.noting_sizes(self._model, self._model.get_output_embeddings()) as sizes:
            self._run(engine)
        return overflows.in_the_head(sizes, reported, len(self._sequence))

    def _stages(self, engine: Captured, reported: Sequence[Mapping[int, float]]) -> Iterator[Stage]:
        """Yield a stage for each part, and one for the code after it. That code is wrong only if it
        is wrong both from the reference's output of the part and from the engine's.
        """
        ours, noisy = self._with_noise(engine, results_too=False)
        theirs, noisy_theirs = self._with_noise(engine, results_too=True)

        def entering(index: int, exact: _Pass, others: list[_Pass]) -> Any:
            """Return the shares of a part's input, or of the logprobs after the last part."""
            if index == len(ours.parts):
                return self._logprob_shares(reported, exact, others)
            rounded = [other.given[index] for other in others]
            return self._state_shares(engine.given[index], exact.given[index], rounded, engine.seen)

        def stage(layer: int | None, part: Part, shares: Any) -> Stage:
            shares = shares.nan_to_num(1e9, posinf=1e9).where(engine.seen, 0)
            return Stage(layer=layer, part=part, shares=shares.tolist())

        for index, part in enumerate(ours.parts):
            gave, rounded = engine.gave[index], [other.gave[index] for other in noisy]
            part_shares = self._state_shares(gave, ours.gave[index], rounded, engine.seen)
            wrong_count = (part_shares[engine.seen] <= 1).logical_not().sum()
            few = wrong_count <= 2 + _TIE_FRACTION * engine.seen.sum()
            if part.kind == "mlp" and self._may_flip_ties and few:
                part_shares = part_shares.where(part_shares <= 1, 0)
            onward = entering(index + 1, ours, noisy).where(engine.seen, 0)
            far = _relative_error(gave, ours.gave[index])[engine.seen] > _RESCALED_GAP
            yield stage(
                part.layer,
                part.kind,
                part_shares * 0 if far.all() and onward.max() <= 1 else part_shares,
            )
            between = onward.minimum(entering(index + 1, theirs, noisy_theirs))
            if index + 1 == len(ours.parts):
                yield stage(None, "head", between)
            else:
                yield stage(part.layer, "residual" if index else "embedding", between)

    def _state_shares(self, got: Any, right: Any, rounded: list[Any], seen: Any) -> Any:
        """Return the error of a hidden state at each position, as a share of its limit.

        The noise is at least the format's rounding error, and its median over the `seen` positions,
        which the engine computed.
        """
        noise = torch.stack([_relative_error(state, right) for state in rounded]).amax(0)
        least = max(_MIN_STATE_NOISE, 2.0 ** -(FRACTION_BITS[self._precision] + 1))
        return _relative_error(got, right) / (
            _NOISE_FACTOR * noise.clamp(max(least, noise[seen].median()))
        )

    def _logprob_shares(
        self, reported: Sequence[Mapping[int, float]], exact: _Pass, others: list[_Pass]
    ) -> Any:
        shares = torch.zeros(len(self._sequence))
        first = len(shares) - len(exact.logprobs)
        top = exact.logprobs.topk(min(TOP, exact.logprobs.shape[1]))
        moved = [other.logprobs.gather(1, top.indices) - top.values for other in others]
        noise = torch.stack(moved).abs().amax((0, 2))
        noise = noise.clamp(max(_MIN_LOGPROB_NOISE, noise.median()))
        for row, table in enumerate(reported):
            if table:
                errors = torch.tensor([*table.values()]) - exact.logprobs[row, [*table]]
                shares[first + row] = errors.abs().max() / (_NOISE_FACTOR * noise[row])
        return shares

    def _with_noise(self, engine: Captured, results_too: bool) -> tuple[_Pass, list[_Pass]]:
        """Return an exact pass on the engine's states, and the passes that show its noise."""
        run = functools.partial(self._run, engine, results_too)
        exact = run()
        if self._precision == "float32":
            with nudged_rotary_frequencies(self._model, 0):
                return exact, [run()]
        with contextlib.ExitStack() as rounding:
            rounding.enter_context(rounding_at_random(self._model, self._precision))
            if self._precision == "float8":  # outside its matmuls, an FP8 engine has 16 bits
                rounding.enter_context(rounding_at_random(self._model, "bfloat16"))
            return exact, [run() for _ in range(_NOISY_PASSES)]

    def _run(self, engine: Captured | None, results_too: bool = False) -> _Pass:
        """Run the reference with each part's input, and with `results_too` its output, taken from
        the engine. States are overwritten in place, so that the residual stream takes them too.
        """
        recorded, width = _Pass(), self._model.get_input_embeddings().weight.shape[1]

        def note(values: Any, kept: list[Any], engine_states: list[Any] | None) -> None:
            state = next((s.view(-1, width) for s in states_in(values, width)), None)
            kept.append(None if state is None else state.clone())
            if engine and engine_states and state is not None:
                state[engine.seen] = engine_states[len(kept) - 1][engine.seen]

        def before(part: ModelPart, _: Any, args: Any, kwargs: Any) -> None:
            recorded.parts.append(part)
            note([*args, *kwargs.values()], recorded.given, engine.given if engine else None)

        def after(_: Any, __: Any, result: Any) -> None:
            note(result, recorded.gave, engine.gave if engine and results_too else None)

        with contextlib.ExitStack() as hooks:
            for part in self._parts:
                hook = functools.partial(before, part)
                hooks.enter_context(part.module.register_forward_pre_hook(hook, with_kwargs=True))
                hooks.enter_context(part.module.register_forward_hook(after))
            recorded.logprobs = self._forward().log_softmax(-1)
        return recorded

    def _at_positions(self, positions: list[int]) -> Any:
        def given(_: Any, args: Any, kwargs: Any) -> Any:
            return args, kwargs | {"position_ids": torch.tensor([positions])}

        return self._model.register_forward_pre_hook(given, with_kwargs=True)


def _relative_error(got: Any, right: Any) -> Any:
    return (got - right).norm(dim=-1) / right.norm(dim=-1).clamp(1e-20)


def _first_shifted_position(engine: Captured) -> int | None:
    """Return the first position whose id is out of step with the one before it. Padding may shift
    all ids alike, which changes nothing.
    """
    shifts = [given - at for at, given in enumerate(engine.positions)]
    pairs = itertools.pairwise(engine.seen.nonzero()[:, 0].tolist())
    return next((at for before, at in pairs if shifts[at] != shifts[before]), None)


def _mismatch(passes: Sequence[dict[str, Any]], plain: _Pass) -> str:
    """Say why the engine's parts cannot be paired with the reference's by order of call."""
    if not any(len(engine_pass["calls"]) > 1 for engine_pass in passes):
        return "no hook in the model's layers was called, as if it ran compiled. Try it uncompiled"
    signatures = [part.signature for part in plain.parts]
    alike = all(
        [signature for signature, *_ in engine_pass["calls"]] == signatures
        for engine_pass in passes
    )
    if not (alike and all(map(has_a_row_per_id, passes))) or any(
        state is None for state in plain.gave
    ):
        return "the engine's model and the reference do not call the same parts in the same order"
    return ""
