"""`fuzz`: search each engine in turn, and save what is found."""

import argparse
import random
import shlex
from collections.abc import Mapping
from pathlib import Path

from vllm_spyre_tests._cli import exits
from vllm_spyre_tests._cli.common import exit_code, say, settings_from
from vllm_spyre_tests._config.files import path_from
from vllm_spyre_tests._data import files
from vllm_spyre_tests._data.cases import Case
from vllm_spyre_tests._data.errors import UsageError
from vllm_spyre_tests._data.findings import NOT_STARTED
from vllm_spyre_tests._data.scenarios import Scenario
from vllm_spyre_tests._engines.base import NoAnswer
from vllm_spyre_tests._fuzz import script
from vllm_spyre_tests._fuzz.engines import engines_to_search
from vllm_spyre_tests._fuzz.search import Search
from vllm_spyre_tests._reference.client import NoReference
from vllm_spyre_tests._report import text
from vllm_spyre_tests._report.folder import ReportFolder, make_room
from vllm_spyre_tests._report.ownership import FINDINGS, LOGS
from vllm_spyre_tests._report.tally import Tally
from vllm_spyre_tests._runs.host import EngineHost
from vllm_spyre_tests._runs.planning import plan
from vllm_spyre_tests._runs.services import Services
from vllm_spyre_tests._runs.targets import Target
from vllm_spyre_tests._runs.verdicts import verdict_of

_DEFAULT_MODEL, _DEFAULT_REPORT = "tiny-llama", "fuzz-report"


def run(arguments: argparse.Namespace, lent: Mapping[str, str] | None = None) -> int:
    settings = settings_from(arguments)
    make_room(folder := path_from(arguments.report or _DEFAULT_REPORT, Path.cwd()))
    over_http = bool(arguments.server or settings.base_url)
    decoders = (t for t in plan(settings, say) if t.setup.kind == "decoder" and t.smallest)
    planned = [target for target in decoders if target.server == over_http]
    targets = [target for target in planned if not target.skip_reason]
    if targets and not settings.named:
        models = [target.model.id for target in targets]
        model = _DEFAULT_MODEL if _DEFAULT_MODEL in models else models[0]
        targets = [target for target in targets if target.model.id == model]
    if not targets:
        say(f"nothing to fuzz: {planned[0].skip_reason if planned else 'no model is a decoder'}")
        return exits.NOTHING_CHECKED

    seed = random.randrange(10**6) if arguments.seed is None else arguments.seed
    say(f"seed {seed}")
    report = ReportFolder(folder, say)
    tally, services, complete = Tally(), Services(lent=lent), False
    tally.notices |= dict.fromkeys(settings.notices)
    host = EngineHost(settings, services, say)
    host.journal.folder = report.path / LOGS
    try:
        for target, share in (e for t in targets for e in engines_to_search(host, t, seed)):
            search = Search(host, target, seed, steer=not arguments.include_known, say=say)
            for case in search.findings(arguments.minutes * 60 * share / len(targets)):
                _report_finding(case, search, host, target, report, tally)
                if not arguments.keep_going:
                    break
            tally.add(*search.summary())
            if tally.summary["failed"] and not arguments.keep_going:
                break
        complete = True
    except (NoReference, NoAnswer) as error:
        raise UsageError(str(error)) from None
    finally:
        host.stop()
        services.close()
        report.finish(tally, complete)
    print(text.terminal(tally))
    text.write_job_summary(tally)
    return exit_code(tally, report)


def _report_finding(
    case: Case, search: Search, host: EngineHost, target: Target, report: ReportFolder, tally: Tally
) -> None:
    verdict = verdict_of(case, search.judge)
    assert verdict.failure
    if verdict.findings[0] not in NOT_STARTED:
        name = f"{FINDINGS}/{target.id}-{tally.summary['failed'] + 1}"
        scenario = Scenario(
            requests=verdict.failure.transcript.requests,
            note=verdict.failure.findings[0].message.partition("\n")[0],
            model=target.model.id,
        )
        command = ["vllm-spyre-tests", "replay", f"{report.path / name}.json"]
        if target.url:
            command += ["--base-url", target.url]
        else:
            where = {"backend": target.backend.name, "mode": target.setup.mode}
            scenario = scenario.but(**where, dtype=target.setup.dtype, engine=target.options)
            source = script.plain_script(host, target, verdict.failure, search.judge)
            report.write(lambda to: files.write_atomically(to / f"{name}.py", source))
        report.write(lambda to: files.save(scenario, to / f"{name}.json"))
        case = case.but(rerun=shlex.join(command))
        verdict = verdict_of(case, search.judge)
    tally.add(case, verdict)
    report.save(case)
    print(text.harmless(f"FAILED {case.id}\n{verdict.message}\n"), flush=True)
