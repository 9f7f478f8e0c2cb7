"""`fuzz` sends random, valid workloads to an engine, judges every token, and saves what goes wrong.

```sh
vllm-spyre-tests fuzz --mode prefix --minutes 5 --report found
```

By default it searches every mode with `tiny-llama`, or with the first decoder if that is not
configured. Workloads mix shared prefixes, next turns, cache salts, special ids, arrivals, aborts,
sampling settings, truncated prompts and prompt logprobs. Their lengths lean towards the edges of
blocks, chunks and the context. Where engines start quickly, half of the time goes to engines with
random options, such as other sizes, too small a KV cache, or speculation. The same `--seed` gives
the same workloads in the same order.

Workloads avoid the installed plugin's known failures.

When a workload fails, `fuzz` confirms that on a fresh engine, and exits with 1. It first spends up
to four more minutes on shrinking the workload to the fewest requests, tokens and settings that
still fail. Each attempt needs a fresh engine, so that is slow on a card. `repro/` in the report
folder, which is `fuzz-report` by default, then has a scenario file, and a plain vLLM script if [one
can show the fault](checks.md#reruns-and-scripts). A failure over HTTP is not shrunk, and has no
script.
"""

# With `--base-url` the plugin is unknown, so workloads avoid every listed failure that would crash a
# server or corrupt its later answers.

# The fresh engine gets the earlier workloads first, if the failure needs them. A crash that takes
# many requests is also tried with three that take every slot and the whole context. If a reduction
# to four requests or fewer samples with no seed, it is kept only if it fails three times running,
# since it might otherwise fail by luck.

import argparse
import random
import shlex
from collections.abc import Mapping
from pathlib import Path

from vllm_spyre_tests._base import exits
from vllm_spyre_tests._base.errors import NoReference, UsageError
from vllm_spyre_tests._base.log import escape_for_terminal, log
from vllm_spyre_tests._cli.common import exit_code, settings_from
from vllm_spyre_tests._config.files import path_from
from vllm_spyre_tests._fuzz.search import Search, engines_to_search
from vllm_spyre_tests._records.locations import Triage
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.verdicts import Verdict
from vllm_spyre_tests._report import text
from vllm_spyre_tests._report.folder import ReportFolder, make_room
from vllm_spyre_tests._report.ownership import LOGS
from vllm_spyre_tests._session.results import Results
from vllm_spyre_tests._session.services import Services
from vllm_spyre_tests._session.session import Session
from vllm_spyre_tests._triage.repro import repro_of
from vllm_spyre_tests._vllm.base import NoAnswer

_DEFAULT_REPORT = "fuzz-report"


def run(arguments: argparse.Namespace, shared: Mapping[str, str] | None = None) -> int:
    settings = settings_from(arguments)
    make_room(folder := path_from(arguments.report or _DEFAULT_REPORT, Path.cwd()))
    session = Session(settings, Services(shared=shared))
    over_http = bool(arguments.server or settings.base_url)
    decoders = (t for t in session.specs if t.setup.kind == "decoder" and t.is_least_parallel)
    planned = [spec for spec in decoders if spec.server == over_http]
    specs = [spec for spec in planned if not spec.skip_reason]
    if specs and not settings.named_models:
        model = max(
            specs, key=lambda spec: spec.is_generated and spec.model.tests == "all"
        ).model.id
        specs = [spec for spec in specs if spec.model.id == model]
    if not specs:
        log.info(
            f"nothing to fuzz: {planned[0].skip_reason if planned else 'no model is a decoder'}"
        )
        return exits.NOTHING_CHECKED

    seed = random.randrange(10**6) if arguments.seed is None else arguments.seed
    log.info(f"seed {seed}")
    results, complete = Results(session), False
    results.open(folder)
    assert results.folder
    tally, session.engines.logs.folder = results.tally, folder / LOGS
    try:
        for spec, share in (e for s in specs for e in engines_to_search(session.engines, s, seed)):
            search = Search(session, spec, seed, steer=not arguments.include_known)
            for recording in search.findings(arguments.minutes * 60 * share / len(specs)):
                results.add(*_finding(recording, search, results.folder))
                if not arguments.keep_going:
                    break
            tally.add(*search.summary())
            if tally.summary["failed"] and not arguments.keep_going:
                break
        complete = True
    except (NoReference, NoAnswer) as error:
        raise UsageError(str(error)) from None
    finally:
        session.close()
        results.finish(exits.PASSED, ended=complete)
    print(text.terminal(tally))
    return exit_code(tally, results.folder)


def _finding(
    recording: Recording, search: Search, report: ReportFolder
) -> tuple[Recording, Verdict]:
    """Write the finding's files to `repro/`, and print it."""
    verdict = search.recorder.verdict(recording)
    assert verdict.failure
    repro = repro_of(search.recorder, recording, verdict.failure)
    report.write(repro.write)
    command = ["vllm-spyre-tests", "replay", str(report.path / repro.files[0])]
    if url := search.recorder.spec.settings.base_url:
        command += ["--base-url", url]
    recording = recording.but(rerun=shlex.join(command), triage=Triage(files=repro.files))
    verdict = search.recorder.verdict(recording)
    print(escape_for_terminal(f"FAILED {recording.id}\n{verdict.message}\n"), flush=True)
    return recording, verdict
