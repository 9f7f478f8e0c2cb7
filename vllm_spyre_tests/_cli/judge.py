"""`judge` compares a recorded run with Hugging Face, and gives each test its verdict. It needs no
vLLM and no device:

```sh
vllm-spyre-tests check --record-only --report run  # on the device
vllm-spyre-tests judge run --report judged  # anywhere
```

While a run is recorded, its tests show as skipped, and only a failed start, a crash, a hang or an
error fails. A wrong answer goes unnoticed at that point, so the engine is not restarted after one.
Read the first failure first, since the later ones may follow from it.

`judge` needs the same weights as the recording, and refuses others. A run with images also needs
the same major version of transformers, and a [`tiny-TYPE`](models.md#any-architecture) model needs
exactly the same version.

From the configuration, `judge` reads only `tolerance.noise`, `may_refuse` and `unreadable`. You can
add one of those and judge again without recording again.

If nothing failed but the folder is not a whole run, the exit code is 2. That happens if `run.json`
is missing, the run was cut short, or a planned test has no transcript.
"""

# Only one recording is in memory at a time. Transformers 4 and 5 process an image differently
# enough to exceed the float32 limit. Transcripts are matched by id, so a copy cannot stand in for a
# lost one. A `run.json` of format 1 lists no ids, so its folder must hold as many different tests
# as it counts. Each plugin, and each version of it, gets its own rows in the summary.

import argparse
import functools
from collections import defaultdict
from pathlib import Path

from vllm_spyre_tests._base import exits, files
from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._cli.common import exit_code
from vllm_spyre_tests._config.accepted import UserAllowances
from vllm_spyre_tests._config.files import path_from
from vllm_spyre_tests._config.settings import model_dir
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge.directions import ErrorPool
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._judge.verdict import verdict_of
from vllm_spyre_tests._records.recordings import Recording, Weights
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._report import text
from vllm_spyre_tests._report.folder import ReportFolder
from vllm_spyre_tests._report.manifest import Manifest
from vllm_spyre_tests._report.ownership import MANIFEST, TRANSCRIPTS, transcripts_in
from vllm_spyre_tests._report.tally import Tally
from vllm_spyre_tests._session.references import References
from vllm_spyre_tests._session.services import Services


def run(arguments: argparse.Namespace) -> int:
    here = Path.cwd()
    folders = list(dict.fromkeys(path_from(name, here).resolve() for name in arguments.folders))
    tally, services = Tally(), Services()
    manifests = {folder: _manifest(folder) for folder in folders}
    present: dict[Path, list[str]] = {folder: [] for folder in folders}
    report = None
    if arguments.report:
        path = path_from(arguments.report, here)
        # An earlier run in the report's folder is moved aside, unless it is being judged.
        report = ReportFolder(path, set_aside=path.resolve() not in folders)
    references = References(services, model_dir(here))

    @functools.cache
    def reference(weights: Weights) -> Reference:
        source = _source(arguments.model, weights.source)
        return references.recorded(weights, source, arguments.trust_remote_code)

    # A pool gathers one engine's differences from Hugging Face over all its tests.
    accepted, pools = UserAllowances(here), defaultdict[tuple[Path, str], ErrorPool](ErrorPool)
    not_judged: dict[str, None] = {}
    try:
        for folder, path in ((f, path) for f in folders for path in transcripts_in(f)):
            try:
                recording = files.load(Recording, path, "transcript")
                present[folder].append(recording.id)
                if recording.transcripts and not recording.weights:
                    raise UsageError(f"{path}: it does not say which weights were recorded")
                recording = accepted.applied_to(recording)
                judge, pool = None, pools[folder, recording.engine]
                if recording.weights:
                    # The claims are what the backend and the user declared of the engine.
                    judge = Judge(recording.claims, reference(recording.weights), FEATURES, pool)
            except UsageError as error:  # the others still get their verdicts
                not_judged[str(error)] = None
                continue
            verdict = verdict_of(recording, judge, FEATURES)
            tally.add(recording, verdict)
            if report and report.path.resolve() not in folders:
                report.save(recording)
    finally:
        services.close()

    gaps = []
    for folder, manifest in manifests.items():
        if manifest:
            tally.whole |= manifest.whole  # the backends on which no option left a test out
            tally.combinations += [p for p in manifest.combinations if p not in tally.combinations]
            tally.unmeasured += manifest.unmeasured
            tally.left += manifest.missing(present[folder])
        if gap := _gap(folder, manifest, present[folder]):
            gaps.append(gap)
    tally.notices |= dict.fromkeys(gaps)
    tally.notices |= dict.fromkeys(f"not judged: {why}" for why in not_judged)
    tally.unmeasured += [*gaps, *not_judged] if tally.qualifications else []
    for cause in tally.causes.smallest_first():
        print(text.describe_cause(cause), end="\n\n")
    print(text.terminal(tally, arguments.verbose))
    if not tally.checked_something:
        print(f"Nothing was checked: {tally.why_nothing_was_checked()}.")
    print(text.totals(tally))
    text.write_job_summary(tally)
    if report:
        finish = report.write_reports if report.path.resolve() in folders else report.finish
        finish(tally, not (gaps or not_judged))
    if not_judged:
        raise UsageError(next(iter(not_judged)))
    code = exit_code(tally, report)
    return exits.INCOMPLETE if gaps and code in (exits.PASSED, exits.NOTHING_CHECKED) else code


def _manifest(folder: Path) -> Manifest | None:
    if (folder / MANIFEST).is_file():
        return files.load(Manifest, folder / MANIFEST, "transcript")
    if not (folder / TRANSCRIPTS).is_dir():
        raise UsageError(
            f"{folder}: there is no {TRANSCRIPTS} folder here. Give what --report wrote"
        )
    return None


def _gap(folder: Path, manifest: Manifest | None, present: list[str]) -> str | None:
    """Say why this folder holds less than a whole run, or return None."""
    if not manifest:
        return f"{folder} has no {MANIFEST}, so nothing shows that the run is whole"
    if not manifest.complete:
        return f"the run in {folder} did not reach its end"
    if missing := manifest.count_missing(present):
        return f"{missing} transcript(s) are missing from {folder}"
    return None


def _source(given: list[str], recorded: str) -> str | None:
    """Return the place that a `--model [RECORDED=]M` gives for the recorded model, if any does."""
    for option in given:
        name, _, place = option.rpartition("=")
        if name in ("", recorded):
            path = path_from(place, Path.cwd())
            return str(path) if path.is_dir() else place
    return None
