"""The geometry of the charts in `report.html`. The template turns it into SVG.

An error is a measured difference from Hugging Face, and a trace has those of one output's tokens. A
finding is a thing that a check found wrong. A lane is one horizontal row of a chart.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_spyre_tests._records.locations import ErrorMap
from vllm_spyre_tests._records.transcripts import Output
from vllm_spyre_tests._records.verdicts import Judgement

WIDTH, LEFT, LANE, PLOT_HEIGHT = 560, 84, 16, 130
"""These are a chart's width, its left margin, and the heights of a lane and of the error plot."""
_MAX_LANES = 24


@dataclass(frozen=True)
class Mark:
    """A bar in a chart, or a dot if it has no width."""

    x: float
    y: float
    kind: str
    """This is the CSS class that gives the mark its colour."""
    title: str
    width: float = 0


@dataclass(frozen=True)
class Chart:
    """What the template draws, in the SVG's own units."""

    marks: list[Mark]
    rows: list[tuple[float, str]]
    """These are the labels down the left side, each with its y."""
    ticks: Sequence[tuple[float, object]]
    height: float
    limit: float | None = None
    """This is the y of the line that marks the limit on errors."""
    key: tuple[str, ...] = ()
    """The legend lists these kinds of mark."""


def _ticks(count: int) -> tuple[float, list[tuple[float, int]]]:
    """Return the width of one of `count` columns, and up to 12 ticks as (x, column)."""
    unit = (WIDTH - LEFT - 8) / count
    return unit, [(LEFT + (n + 0.5) * unit, n) for n in range(0, count, math.ceil(count / 12))]


def _wrong_positions(failure: Judgement) -> dict[tuple[int | None, int], int | None]:
    """Map each (request, sample) that has a finding to the position of its first one."""
    return {(f.request, f.sample): f.position for f in reversed(failure.findings)}


def _events(output: Output, wrong_position: int | None) -> dict[int, str]:
    """Return what happened to this output in each engine step."""
    if output.arrived is None:
        return {}
    busy = (*output.prefill_steps, *output.token_steps, *filter(None, [output.aborted]))
    events = dict.fromkeys(range(output.arrived, max(busy, default=output.arrived) + 1), "waiting")
    events |= dict.fromkeys(output.token_steps, "decode")
    events |= dict.fromkeys(output.prefill_steps, "prefill")
    if output.aborted is not None:
        events[output.aborted] = "aborted"
    if wrong_position is not None and wrong_position < len(output.token_steps):
        events[output.token_steps[wrong_position]] = "wrong"
    return events


def timeline(failure: Judgement) -> Chart | None:
    """Chart each request over the engine's steps. Return None over HTTP, which has no steps."""
    wrong = _wrong_positions(failure)
    outputs = sorted(failure.transcript.outputs, key=lambda o: (o.request, o.sample) not in wrong)
    outputs = sorted(outputs[:_MAX_LANES], key=lambda o: (o.request, o.sample))
    lanes = [_events(output, wrong.get((output.request, output.sample))) for output in outputs]
    if not any(lanes):
        return None
    unit, ticks = _ticks(1 + max(step for lane in lanes for step in lane))
    marks = [
        Mark(LEFT + step * unit, row * LANE, kind, f"step {step}: {kind}", unit * 0.88)
        for row, lane in enumerate(lanes)
        for step, kind in lane.items()
    ]
    names = [
        f"request {o.request}.{o.sample}" if o.sample else f"request {o.request}" for o in outputs
    ]
    return lanes_of(marks, names, ticks, ("waiting", "prefill", "decode", "aborted", "wrong"))


def lanes_of(
    marks: list[Mark], names: list[str], ticks: Sequence[tuple[float, object]], key: tuple[str, ...]
) -> Chart:
    rows = [(n * LANE + 7.0, name) for n, name in enumerate(names)]
    return Chart(marks, rows, ticks, len(names) * LANE, key=key)


def layers(errors: ErrorMap) -> Chart:
    """Chart each layer's error over its limit. A column covers `errors.run` token positions."""
    unit, ticks = _ticks(max(map(len, errors.rows.values())))
    marks = [
        Mark(
            LEFT + column * unit,
            row * LANE,
            "wrong" if share > 1 else "close" if share > 0.5 else "right",
            f"{name}, from position {column * errors.run}: {share:.3g} of the limit",
            unit * 0.88,
        )
        for row, (name, shares) in enumerate(errors.rows.items())
        for column, share in enumerate(shares)
    ]
    ticks = [(x, column * errors.run) for x, column in ticks]
    return lanes_of(marks, list(errors.rows), ticks, ("right", "close", "wrong"))


def errors(failure: Judgement, limit: float | None) -> Chart | None:
    """Chart each token's error on a logarithmic scale, with the limit."""
    traces = failure.traces[: _MAX_LANES * 4]
    values = [error for trace in traces for error in trace.errors]
    if not values or not limit:
        return None
    low = max(-8, math.floor(math.log10(max(min(*values, limit / 10), 1e-8))))
    high = math.ceil(math.log10(min(max(*values, limit * 3), 1e4)))

    def height(value: float) -> float:
        share = (math.log10(min(max(value, 10.0**low), 10.0**high)) - low) / (high - low)
        return 6 + (1 - share) * (PLOT_HEIGHT - 12)

    unit, ticks = _ticks(max(len(trace.errors) for trace in traces))
    marks = [
        Mark(
            LEFT + (position + 0.5) * unit,
            height(error),
            "wrong" if error > limit else "decode",
            f"request {trace.request}, token {position}: {error:.3g}",
        )
        for trace in traces
        for position, error in enumerate(trace.errors)
    ]
    rows = [(height(10.0**power), f"1e{power}") for power in range(low, high + 1, 2)]
    return Chart(marks, rows, ticks, PLOT_HEIGHT, height(limit))
