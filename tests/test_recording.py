"""Record here, judge there, and the report folder."""

import errno
import json
import shutil
from pathlib import Path

import pytest

from tests import honest
from tests.kit import ONE_ENGINE
from vllm_spyre_tests import UsageError
from vllm_spyre_tests._base import files
from vllm_spyre_tests._models import locate
from vllm_spyre_tests._report import ReportFolder, Tally

STORED = Path(__file__).with_name("stored")


@pytest.mark.long
def test_judge_gives_the_verdicts_of_a_live_run_without_vllm(warm, kit):
    selection = (
        "check",
        *ONE_ENGINE,
        "-k",
        "one_request or allowed_token_ids-alone or top_k-last or json-alone",
    )
    live = warm(*selection, report="live").report
    recorded = warm(*selection, "--record-only", report="recorded")
    assert (recorded.code, recorded.report["summary"]["tokens_checked"]) == (0, 0)
    for name in ("vllm", "vllm_spyre"):
        kit.write(f"absent/{name}/__init__.py", "raise ImportError('not on this machine')")
    env = {
        "PYTHONPATH": str(kit.folder / "absent"),
        "VLLM_SPYRE_TESTS_CACHE": str(kit.folder / "cache"),
    }
    judged = kit("judge", "recorded", **env)
    assert (judged.code, judged.report["summary"]) == (0, live["summary"])
    assert [case["outcome"] for case in judged.report["cases"]] == [
        case["outcome"] for case in live["cases"]
    ]
    assert live["summary"]["known_failures"] == 1
    assert len(kit("judge", "recorded", "live", **env).report["cases"]) == 2 * len(live["cases"])


@pytest.fixture
def recorded(tmp_path, tiny):
    folder = ReportFolder(tmp_path / "run")
    for number in range(2):
        folder.save(honest.case(tiny, honest.transcript(tiny), id=f"test_{number}"))
    folder.finish(Tally(), complete=True)
    return folder.path


def test_judge_refuses_other_weights_and_finds_moved_ones(warm, recorded):
    result = warm("judge", recorded, "--model", "tiny-granite")
    assert result.code == 4
    assert "differ from those recorded" in result.output
    moved = shutil.copytree(locate.on_disk("tiny-llama", None, None), warm.folder / "moved")
    assert warm("judge", recorded, "--model", f"tiny-llama={moved}").code == 0


def test_a_damaged_or_missing_transcript_is_never_green(warm, recorded):
    first = min(recorded.glob("transcripts/*"))
    first.write_text(first.read_text()[:200])
    result = warm("judge", recorded)
    assert (result.code, result.report["summary"]["passed"]) == (4, 1)
    assert first.name in result.output
    first.unlink()
    assert warm("judge", recorded).code == 2


@pytest.mark.parametrize("stored_format", [1, 2])
@pytest.mark.parametrize("damage", ["no run.json", "a duplicate"])
def test_judge_wants_every_case_by_id(warm, recorded, stored_format, damage):
    if stored_format == 1:
        recorded = shutil.copytree(STORED / "format-1" / "run", warm.folder / "old")
    first, second = sorted(recorded.glob("transcripts/*"))
    if damage == "a duplicate":
        shutil.copy(first, second)
    else:
        (recorded / "run.json").unlink()
    result = warm("judge", recorded)
    assert (result.code, result.report["complete"]) == (2, False)
    assert ("are missing" if damage == "a duplicate" else "no run.json") in result.output


def test_recordings_are_format_4_and_the_report_is_format_1(warm):
    result = warm("judge", STORED / "format-1" / "run")
    written = [result.folder / "run.json", *result.folder.glob("transcripts/*")]
    assert [json.loads(path.read_text())["format"] for path in written] == [4, 4, 4]
    assert result.report["format"] == 1
    assert warm("judge", result.folder, report=None).code == 0
    written[0].write_text('{"format": 5}')
    assert "reads format 1 to 4" in warm("judge", result.folder, report=None).output


def test_inconclusive_cases_are_shown_apart(warm, tiny):
    folder, reason = ReportFolder(warm.folder / "run"), "the setting changed no token"
    endings = {"passes": {}, "skips": {"skipped": "no room"}, "unsure": {"inconclusive": reason}}
    for name, ending in endings.items():
        folder.save(honest.case(tiny, honest.transcript(tiny), id=name, **ending))
    folder.finish(Tally(), complete=True)
    result = warm("judge", "run", GITHUB_STEP_SUMMARY=str(warm.folder / "job.md"))
    summary = result.report["summary"]
    assert (summary["passed"], summary["inconclusive"], summary["skipped"]) == (1, 1, 2)
    assert [case["inconclusive"] for case in result.report["cases"]] == [False, False, True]
    page = (result.folder / "report.html").read_text()
    assert "1 inconclusive, 1 skipped" in result.output.splitlines()[-1]
    assert "1 inconclusive, 1 skipped" in page
    job = (warm.folder / "job.md").read_text()
    assert "| 1 | 0 | 0 | 1 | 1 |" in job
    assert all(reason in shown for shown in (result.output, page, job))


def test_a_second_run_cannot_take_a_folder_in_use(tmp_path):
    first = ReportFolder(tmp_path)
    with pytest.raises(UsageError, match="another run"):
        ReportFolder(tmp_path)
    first.finish(Tally(), complete=True)


def test_a_full_disk_moves_the_rest_elsewhere(tmp_path, tiny, monkeypatch):
    folder, write = ReportFolder(tmp_path / "full"), files.write_atomically

    def full(path, text):
        if tmp_path / "full" in path.parents:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, text)

    monkeypatch.setattr(files, "write_atomically", full)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    folder.save(honest.case(tiny, honest.transcript(tiny)))
    folder.finish(Tally(), complete=True)
    assert "No space left" in folder.write_error
    (saved,) = folder.path.glob("transcripts/*.json")
    assert json.loads(saved.read_text())["transcripts"]
