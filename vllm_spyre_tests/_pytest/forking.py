"""Lets `--forked` work on pytest 9.2, whose reports pytest-forked 1.7.5 cannot pass on."""

import sys
from typing import Any

import pytest


def fix_pytest_forked() -> None:
    """A report's id is now an object, which marshal does not take."""
    if not (forked := sys.modules.get("pytest_forked")):
        return
    plain = forked.serialize_report

    def serialize_report(report: pytest.TestReport) -> dict[str, Any]:
        fields = {name: value for name, value in plain(report).items() if name != "_id"}
        return fields | {"nodeid": report.nodeid}

    vars(forked)["serialize_report"] = serialize_report
