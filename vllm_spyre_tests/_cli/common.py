"""What the subcommands share."""

import argparse
from pathlib import Path

from vllm_spyre_tests._base import exits
from vllm_spyre_tests._config.settings import Options, Settings
from vllm_spyre_tests._report.folder import ReportFolder
from vllm_spyre_tests._report.tally import Tally
from vllm_spyre_tests._session.settings import read_settings


def settings_from(arguments: argparse.Namespace) -> Settings:
    given = {
        name: value
        for name, value in vars(arguments).items()
        if name in Options.__annotations__ and value is not None
    }
    return read_settings(Options(**given), Path.cwd())


def exit_code(tally: Tally, report: ReportFolder | None) -> int:
    if tally.has_failed or tally.release_verdict == "fail":
        return exits.FAILED
    if report and report.write_error:
        return exits.REPORT_NOT_WRITTEN
    # A blind spot is something that the run should have checked and could not, such as the metrics.
    is_checked = tally.checked_something and not tally.blind_spots
    is_checked &= tally.release_verdict != "cannot tell" and not tally.unmeasured
    return exits.PASSED if is_checked else exits.NOTHING_CHECKED
