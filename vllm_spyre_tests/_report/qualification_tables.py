"""The tables and the charts of `qualify`, which the terminal, the page and a job's summary share."""

import math
from collections.abc import Iterator, Mapping, Sequence

from vllm_spyre_tests._records.measurements import Sample
from vllm_spyre_tests._report import charts, figures
from vllm_spyre_tests._report.figures import Figure, estimates
from vllm_spyre_tests._report.qualification import Qualification

Table = list[list[str]]
_LEAST_ON_A_LOG_SCALE = 1e-14


def quality(engine: Qualification) -> Table:
    alone = engine.format_alone
    rows = [
        [
            figure.label,
            figure.text(estimate),
            figure.text(alone.get(figure)) or ("nothing" if engine.precision == "float32" else ""),
            f"{'at least' if figure.should_be_high else 'at most'} {figure.number(engine.limit(figure))}",
            engine.decision(figure, estimate),
        ]
        for figure, estimate in engine.quality.items()
    ]
    headings = [
        "quality",
        "engine (95% interval)",
        f"cost of {engine.precision} alone",
        "limit",
        "",
    ]
    return [headings, *rows] if rows else []


def speed(engine: Qualification) -> Table:
    return breakdown("requests at once", engine.by_load, figures.SPEED)


def breakdown(
    heading: str,
    parts: Mapping[str, list[Sample]] | Mapping[int, list[Sample]],
    wanted: Sequence[Figure] = figures.QUALITY,
) -> Table:
    found = {part: estimates(wanted, samples) for part, samples in parts.items()}
    shown = [figure for figure in wanted if any(figure in row for row in found.values())]
    rows = [
        [str(part), str(len(samples)), *(f.text(found[part].get(f)) for f in shown)]
        for part, samples in parts.items()
    ]
    return [[heading, "samples", *(figure.label for figure in shown)], *rows] if rows else []


def remarks(engine: Qualification) -> Iterator[str]:
    for figure, estimate in engine.unlisted.items():
        yield (
            f"KL is a lower bound: {figure.number(estimate.value)} of the probability lay outside "
            "the engine's top 20 tokens, and a wrong order among those cannot be seen."
        )
    for figure, estimate in engine.invariance.items():
        yield f"A greedy answer {figure.label} in {figure.text(estimate)} of cases."
    for samples in [*engine.by_load.values()][:1]:
        yield f"Speed is the median over rounds, with {samples[0].kind}, on {engine.first.machine}."
    if engine.first.start_seconds:
        yield f"The engine started in {engine.first.start_seconds:.1f} s."


def plots(engine: Qualification) -> Iterator[tuple[charts.Chart, str, str]]:
    """Yield each chart with its title, and the label of its axis."""
    main = (
        figures.KL_MEAN if figures.KL_MEAN in engine.quality else next(iter(engine.quality), None)
    )
    for title, parts in {"kind of text": engine.by_kind, "position": engine.by_position}.items():
        if main:
            yield _chart(main, parts, engine.limit(main)), f"Quality by {title}", main.label
    loads = {f"{load} at once": samples for load, samples in engine.by_load.items()}
    for figure in estimates(figures.SPEED, engine.samples["speed"]):
        yield _chart(figure, loads, engine.limit(figure)), figure.label.capitalize(), figure.label


def _chart(figure: Figure, parts: Mapping[str, list[Sample]], limit: float | None) -> charts.Chart:
    """Give each part a lane, with a dot for its value and a bar for its interval."""
    lanes = [(name, figure.of(own), figure.of(own, True)) for name, own in parts.items()]
    found = [estimate for _, *pair in lanes for estimate in pair if estimate]
    numbers = [n for e in found for n in (e.value, e.low, e.high, limit) if n is not None]
    if is_logarithmic := figure is figures.KL_MEAN:
        powers = [math.log10(max(number, _LEAST_ON_A_LOG_SCALE)) for number in numbers]
        low, high = math.floor(min(powers)), math.floor(max(powers)) + 1
        ticks = [10.0**power for power in range(low, high + 1, math.ceil((high - low) / 6))]
    else:
        least = 0 if figure in figures.SPEED else min(numbers)
        ticks = [least + (max(numbers) - least) * step / 4 for step in range(5)]

    def x(number: float) -> float:
        if is_logarithmic:
            share = (math.log10(max(number, _LEAST_ON_A_LOG_SCALE)) - low) / (high - low)
        else:
            share = (number - ticks[0]) / (ticks[-1] - ticks[0] or 1)
        return charts.LEFT + 4 + share * (charts.WIDTH - charts.LEFT - 32)

    marks = []
    for row, (name, estimate, alone) in enumerate(lanes):
        top, title = row * charts.LANE, f"{name}: {figure.text(estimate)}"
        if estimate and estimate.low is not None and estimate.high is not None:
            left = x(estimate.low)
            marks.append(charts.Mark(left, top, "interval", title, x(estimate.high) - left + 1))
        if limit:
            marks.append(charts.Mark(x(limit), top, "limit", f"limit: {limit:g}", 2))
        for kind, dot in {"format": alone, "engine": estimate}.items():
            if dot:
                marks.append(charts.Mark(x(dot.value), top + 6.5, kind, figure.text(dot)))
    key = [
        kind
        for kind in ("engine", "interval", "format", "limit")
        if any(m.kind == kind for m in marks)
    ]
    return charts.lanes_of(marks, [*parts], [(x(n), figure.number(n)) for n in ticks], tuple(key))
