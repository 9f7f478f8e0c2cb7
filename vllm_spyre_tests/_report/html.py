"""The HTML reports. Each is self-contained and has no script, and all its values are escaped."""

from pathlib import Path

import jinja2

from vllm_spyre_tests._base.log import escape_for_terminal
from vllm_spyre_tests._records.verdicts import Judgement, Trace
from vllm_spyre_tests._report import architectures, charts, qualification_tables, text
from vllm_spyre_tests._report.tally import Tally


def render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["harmless"] = escape_for_terminal
    return environment.get_template(template).render(**values)


def page(tally: Tally, complete: bool) -> str:
    return render(
        "page.html",
        tally=tally,
        causes=tally.causes.smallest_first(),
        status=_status(tally, complete),
        charts=charts,
        text=text,
        measured=qualification_tables,
        wrong=_wrong_traces,
        architectures=architectures.table(tally.rows),
    )


def _status(tally: Tally, complete: bool) -> tuple[str, str]:
    """Return the CSS class and the text of the page's headline."""
    checked = set().union(*(row.checked for row in tally.rows))
    if verdict := tally.release_verdict:
        return {"pass": "good", "fail": "bad"}.get(verdict, "unsure"), verdict.capitalize()
    if failed := tally.summary["failed"]:
        return "bad", f"{failed} failed"
    if tally.contradictions:  # the run disproves what was claimed of a feature's support
        return "bad", "A claim is contradicted"
    if not complete:
        return "unsure", "Incomplete run"
    if not tally.checked_something:
        return "unsure", "Nothing was checked"
    # "compared" says that a test's outputs were compared with Hugging Face's.
    return ("good", "Passed") if "compared" in checked else ("unsure", "Not compared")


def _wrong_traces(failure: Judgement) -> list[Trace]:
    """Return the traces (per-token errors and texts) of up to three wrong outputs with a text."""
    wrong = {(finding.request, finding.sample) for finding in failure.findings}
    traces = [trace for trace in failure.traces if (trace.request, trace.sample) in wrong]
    return [trace for trace in traces if trace.engine_text or trace.reference_text][:3]
