"""`--report` touches only what the kit wrote, and never shows an earlier run as this one."""

import os
import shutil
import signal
import threading

import pytest

from tests.kit import HEADER, ONE_ENGINE, serving, wait_for
from tests.test_promises import STORED
from vllm_spyre_tests import UsageError
from vllm_spyre_tests._report import ReportFolder, Tally

_HANGS = """
import os, pathlib, time

def test_first(engine):
    engine.run([Request([1, 2])])

def test_second(engine):
    pathlib.Path("began").touch()
    time.sleep(600)
"""


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("[!.]*") if path.is_file()}


def earlier_run(folder):
    shutil.copytree(STORED / "format-2" / "run", folder)
    report, tally = ReportFolder(folder, set_aside=False), Tally()
    report.finish(tally, complete=True)
    tally.close()
    return files_in(folder)


def test_only_the_kits_files_are_set_aside(kit):
    ours = earlier_run(kit.folder / "out")
    theirs = {
        "repro/my-static-analysis-1.py",
        "transcripts/meeting.txt",
        "engine-logs/my-prefix-run.1.log",
        "compare.html",
    }
    for name in theirs:
        kit.write(f"out/{name}", "mine")
    ReportFolder(kit.folder / "out")
    assert files_in(kit.folder / "out") == {"run.json", *theirs, *(f"earlier/1/{n}" for n in ours)}


@pytest.mark.parametrize(
    "name", ["report.json", "report.html", "run.json", "transcripts/20240101-call-20240102.json"]
)
def test_a_users_file_in_the_kits_place_is_refused_and_kept(kit, name):
    kit.write(f"out/{name}", '{"mine": 1}')
    with pytest.raises(UsageError, match=f"{name} is not as the kit writes it"):
        ReportFolder(kit.folder / "out")
    assert files_in(kit.folder / "out") == {name}


def test_a_finding_that_is_replayed_stays_where_it_is(kit):
    scenario = '{"format": 1, "requests": [{"prompt": [1]}]}'
    kept, _ = (kit.write(f"out/repro/fuzz-0000000{n}.json", scenario) for n in (1, 2))
    ReportFolder(kit.folder / "out", inputs=[kept])
    assert [*kit.folder.glob("out/repro/*")] == [kept]


def test_a_run_that_is_killed_while_it_plans_leaves_no_earlier_report(kit):
    earlier_run(kit.folder / "out")
    asked, over = threading.Event(), threading.Event()
    with serving(lambda _: asked.set() or over.wait(60)) as hub:
        process = kit.start("check", "--model", "o/m", "--report", "out", HF_ENDPOINT=hub)
        wait_for(asked.is_set)
        os.kill(process.pid, signal.SIGKILL)
        over.set()
    assert not list(kit.folder.glob("out/report.*"))
    assert (kit.folder / "out/earlier/1/report.json").exists()


def test_a_resumed_run_that_is_killed_leaves_no_report_of_its_first_part(warm):
    command = ("check", *ONE_ENGINE, warm.write("test_own.py", HEADER + _HANGS))
    assert warm(*command, "--budget", "0.0001").report["left"]
    process = warm.start(*command, "--report", "report", "--resume")
    wait_for((warm.folder / "began").exists)
    os.kill(process.pid, signal.SIGKILL)
    assert not list(warm.folder.glob("report/report.*"))
