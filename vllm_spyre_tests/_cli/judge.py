"""`judge`: verdicts for recorded runs, one case in memory at a time."""

import argparse
import functools
from pathlib import Path

from vllm_spyre_tests._cli import exits
from vllm_spyre_tests._cli.common import exit_code, say
from vllm_spyre_tests._config.files import path_from
from vllm_spyre_tests._config.settings import model_dir
from vllm_spyre_tests._data import files
from vllm_spyre_tests._data.cases import Case, Weights
from vllm_spyre_tests._data.errors import UsageError
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._report import text
from vllm_spyre_tests._report.folder import MANIFEST, TRANSCRIPTS, Manifest, ReportFolder
from vllm_spyre_tests._report.tally import Tally
from vllm_spyre_tests._runs.references import References
from vllm_spyre_tests._runs.services import Services
from vllm_spyre_tests._runs.verdicts import verdict_of


def run(arguments: argparse.Namespace) -> int:
    here = Path.cwd()
    folders = list(dict.fromkeys(path_from(name, here).resolve() for name in arguments.folders))
    tally, services = Tally(), Services()
    gaps = [gap for folder in folders if (gap := _gap(folder))]
    tally.notices |= dict.fromkeys(gaps)
    report = None
    if arguments.report:
        path = path_from(arguments.report, here)
        report = ReportFolder(path, say, set_aside=path.resolve() not in folders)
    references = References(services, model_dir(here), say)

    @functools.cache
    def reference(weights: Weights) -> Reference:
        source = _source(arguments.model, weights.source)
        return references.recorded(weights, source, arguments.trust_remote_code)

    refusals: dict[str, None] = {}
    try:
        for path in (path for folder in folders for path in _transcripts(folder)):
            try:
                case = files.load(Case, path, "transcript")
                if case.transcripts and not case.weights:
                    raise UsageError(f"{path}: it does not say which weights were recorded")
                judge = Judge(case.criteria, reference(case.weights)) if case.weights else None
            except UsageError as error:  # the other cases still get their verdicts
                refusals[str(error)] = None
                continue
            verdict = verdict_of(case, judge)
            tally.add(case, verdict)
            if report and report.path.resolve() not in folders:
                report.save(case)
            if verdict.outcome == "failed":
                print(text.harmless(f"FAILED {verdict.id}\n{verdict.message}\n"))
    finally:
        services.close()

    tally.notices |= dict.fromkeys(f"not judged: {refusal}" for refusal in refusals)
    print(text.terminal(tally))
    print(", ".join(f"{count} {name.replace('_', ' ')}" for name, count in tally.summary.items()))
    text.write_job_summary(tally)
    if report:
        finish = report.write_reports if report.path.resolve() in folders else report.finish
        finish(tally, not (gaps or refusals))
    if refusals:
        raise UsageError(next(iter(refusals)))
    return exit_code(tally, report) or (exits.INCOMPLETE if gaps else exits.PASSED)


def _transcripts(folder: Path) -> list[Path]:
    return sorted((folder / TRANSCRIPTS).glob("[!.]*.json"))


def _gap(folder: Path) -> str | None:
    """Why this folder is less than a whole run, if it is."""
    if not ((folder / TRANSCRIPTS).is_dir() or (folder / MANIFEST).is_file()):
        raise UsageError(
            f"{folder}: there is no {TRANSCRIPTS} folder here. Give what --report wrote"
        )
    if not (folder / MANIFEST).is_file():
        return None
    manifest = files.load(Manifest, folder / MANIFEST, "transcript")
    if not manifest.complete:
        return f"the run in {folder} did not reach its end"
    missing = manifest.cases - len(_transcripts(folder))
    return f"{missing} transcript(s) are missing from {folder}" if missing > 0 else None


def _source(given: list[str], recorded: str) -> str | None:
    for option in given:
        name, _, place = option.rpartition("=")
        if name in ("", recorded):
            path = path_from(place, Path.cwd())
            return str(path) if path.is_dir() else place
    return None
