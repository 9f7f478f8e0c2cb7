"""The table that gives each model architecture's result on each backend."""

from collections import defaultdict

from vllm_spyre_tests._models import layouts
from vllm_spyre_tests._records.recordings import PLUGIN_MODE
from vllm_spyre_tests._report.rows import Row

_UNPLANNED = "-"
_MIN_ARCHITECTURES = 3
"""A run with fewer architectures gets no such table, since the table of engines says it all."""


def table(rows: list[Row]) -> list[list[str]]:
    """Return the headings and a line for each architecture and model, or [] for a small run.

    Each `Row` sums up the tests of one engine.
    """
    grouped: dict[tuple[str, str], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    # Leave out the tests of a model's folder format, and those that read the plugin's source.
    rows = [
        row for row in rows if not row.model.startswith(layouts.PREFIX) and row.mode != PLUGIN_MODE
    ]
    architectures = {row.model: row.architecture for row in rows if row.architecture}
    for row in rows:
        if row.model in architectures:
            grouped[architectures[row.model], row.short_model][row.backend].append(row)
    if len(set(architectures.values())) < _MIN_ARCHITECTURES:
        return []
    backends = sorted({row.backend for row in rows})
    lines = [[*key, *(_state(grouped[key][name]) for name in backends)] for key in sorted(grouped)]
    return [["architecture", "model", *backends], *lines]


def _state(rows: list[Row]) -> str:
    seen = {outcome for row in rows for outcome in +row.outcomes}  # `+` drops zero counts
    if not rows:
        return _UNPLANNED
    if "failed" in seen:
        return "failed"
    if "known_failure" in seen:
        return "known failures" if "passed" in seen else "only known failures"
    if "passed" in seen:
        # A test can pass without being compared with Hugging Face, as with dummy weights.
        return "passed" if any("compared" in row.checked for row in rows) else "not compared"
    if any(row.skip_cause == "unsupported architecture" for row in rows):
        return "not supported"
    return "not checked"


def not_checked(rows: list[Row]) -> dict[str, list[str]]:
    """Map each backend to the models that were planned on it, and of which nothing was checked."""
    headings, *body = table(rows) or [[]]
    states = ("not supported", "not checked")
    found = {
        backend: [line[1] for line in body if line[column] in states]
        for column, backend in list(enumerate(headings))[2:]
    }
    return {backend: models for backend, models in found.items() if models}
