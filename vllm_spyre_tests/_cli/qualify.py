"""`qualify` measures a model's quality, batch invariance and speed, and says whether it can ship.
[Decide whether a model can ship](../how-to/qualify.md) explains the figures.

It needs `--model`, and cannot measure an encoder-decoder model. It starts one offline engine on
each backend, in the backend's last mode and first dtype, or one for each mode and dtype that you
name. The engines share `--minutes` equally. Starting does not count against that time, and a round
of requests that has begun is finished. On CPU the kit's own shortcuts are in force, such as
`enforce_eager`, and only a backend's first start includes importing vLLM.

Every answer is also judged as `check` would judge it. The verdict is one of these:

- "pass" (exit code 0): every figure's interval is within [its
  limit](configuration.md#limits-for-a-release).
- "fail" (1): an answer is wrong, or a figure's whole interval is beyond its limit.
- "cannot tell" (5): an interval straddles its limit.

The report goes to `qualify-report` by default. With `--record-only` the run cannot know when the
figures decide, so it records 256 samples if the time allows. `judge` then gives the verdict, by the
limits that were in force during the recording.
"""

import argparse
from pathlib import Path

from vllm_spyre_tests._base import exits
from vllm_spyre_tests._base.errors import NoReference, UsageError
from vllm_spyre_tests._base.log import escape_for_terminal, log
from vllm_spyre_tests._cli.common import exit_code, settings_from
from vllm_spyre_tests._config.files import path_from
from vllm_spyre_tests._config.prompt_files import copy_if_pipe
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._qualify.campaign import Campaign
from vllm_spyre_tests._report import text
from vllm_spyre_tests._report.folder import make_room
from vllm_spyre_tests._report.ownership import LOGS
from vllm_spyre_tests._session.refused_starts import EngineRefused
from vllm_spyre_tests._session.results import Results
from vllm_spyre_tests._session.services import Services
from vllm_spyre_tests._session.session import Session
from vllm_spyre_tests._vllm.base import NoAnswer

_DEFAULT_REPORT = "qualify-report"


def run(arguments: argparse.Namespace) -> int:
    if arguments.prompts:
        arguments.prompts = copy_if_pipe(arguments.prompts, Path.cwd())
    settings = settings_from(arguments)
    if not settings.named_models:
        raise UsageError("qualify needs --model: a Hub id, a folder or a built-in model")
    make_room(folder := path_from(arguments.report or _DEFAULT_REPORT, Path.cwd()))
    session = Session(settings, Services(), arguments.record_only)
    planned = _engines(session.specs, over_http=bool(arguments.server or settings.base_url))
    specs = [spec for spec in planned if not spec.skip_reason]
    # A backend that nobody named is planned everywhere, and runs only where it can.
    named = (
        s for s in planned if s.backend in settings.named_backends or not s.backend.unavailable()
    )
    unmeasured = [
        f"{s.id}: {s.skip_reason}" for s in (named if specs else planned) if s.skip_reason
    ]
    results, complete = Results(session), False
    results.open(folder)
    session.engines.logs.folder = folder / LOGS
    try:
        session.fetch_models(specs)
        for spec in specs:
            try:
                Campaign(session, results, spec).run(60 * arguments.minutes / len(specs))
            except (EngineRefused, NoAnswer) as reason:
                unmeasured.append(f"{spec.id}: {reason}")
        complete = True
    except NoReference as error:
        raise UsageError(str(error)) from None
    finally:
        session.close()
        results.tally.unmeasured += [
            *unmeasured,
            *["the run did not reach its end"] * (not complete),
        ]
        results.finish(exits.PASSED, ended=complete)
    for cause in results.tally.causes.smallest_first():
        print(text.describe_cause(cause), end="\n\n")
    print(text.terminal(results.tally))
    assert results.folder
    log.info(escape_for_terminal(f"report: {results.folder.path / 'report.html'}"))
    return exit_code(results.tally, results.folder)


def _engines(specs: list[EngineSpec], over_http: bool) -> list[EngineSpec]:
    """Choose from the plan. Of two engines that differ only in room for long prompts, take the larger."""
    if unfit := next((spec for spec in specs if spec.setup.kind == "encoder_decoder"), None):
        raise UsageError(
            f"{unfit.model.id} is an encoder-decoder model, which qualify cannot measure"
        )
    return [
        spec
        for spec in specs
        if spec.server == over_http
        and spec.is_least_parallel
        and (spec.in_last_mode or spec.settings.modes)
        and not (spec.in_extra_dtype or spec.purpose == "the suite")
    ]
