"""`repro/`, and `replay` of stored transcripts and for `git bisect`."""

import os
import shutil
import subprocess
import sys

import pytest

from faultbank.planting import bank, planted
from tests.kit import HEADER, ONE_ENGINE, ROOT

FAULTS = bank()
FAULT = FAULTS["decode-position"]
BASIC = ("check", *ONE_ENGINE, "-m", "basic")


@pytest.mark.long
def test_the_script_runs_wherever_it_is_sent_and_holds_no_secret(run, plugin):
    run.write(
        "test_own.py",
        HEADER
        + """
@pytest.mark.vllm_engine(env={"HF_TOKEN": "hf_" + "private"})
def test_own(engine, prompts):
    engine.verify([Request(prompts.of_length(9), max_tokens=4)])
""",
    )
    with planted(FAULT, plugin):
        result = run("check", *ONE_ENGINE, "test_own.py")
        for path in result.folder.rglob("*.*"):
            assert b"hf_private" not in path.read_bytes()
        (script,) = shutil.move(result.folder / "repro", run.folder / "sent to a friend").glob(
            "*.py"
        )
        assert "'model': str(HERE / " in script.read_text()
        ran = subprocess.run(
            [sys.executable, script], env=os.environ | run.env, capture_output=True, text=True
        )
    assert (ran.returncode, ": expected -" in ran.stdout) == (1, True)
    assert "FAULT: request 0, token 1" in ran.stderr


@pytest.mark.long
def test_a_transcript_is_replayed_and_bisected(run, plugin):
    crash = FAULT.but(edits=[("class BaseSpyreModelRunner", "1 / 0\nclass BaseSpyreModelRunner")])
    with planted(FAULT, plugin):
        result = run(*BASIC)
        (transcript,) = result.folder.glob("transcripts/*.json")
        (scenario,) = result.folder.glob("repro/*.json")
        assert run("replay", transcript, report="replayed").code == 1
        assert run("replay", "--bisect", scenario, report=None).code == 1
    assert run("replay", "--bisect", transcript, report=None).code == 0
    with planted(crash, plugin):
        assert run("replay", "--bisect", transcript, report=None).code == 125
    other = scenario.read_text().replace('"fails_with": "logprob"', '"fails_with": "crash"')
    with planted(FAULT, plugin):
        assert run("replay", "--bisect", run.write("other.json", other), report=None).code == 125
    assert run("replay", "--bisect", "missing.json", report=None).code == 128

    notes = run.write("report/repro/notes.txt", "mine")
    assert run(*BASIC).code == 0
    assert [*notes.parent.iterdir()] == [notes]
    assert len([*result.folder.glob("earlier/1/repro/*")]) == 3


def test_a_transcript_of_the_first_format_is_replayed(warm):
    result = warm("replay", min(ROOT.glob("tests/stored/format-1/run/transcripts/*")))
    assert (result.code, result.report["summary"]["passed"]) == (0, 1)
