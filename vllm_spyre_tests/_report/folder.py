"""The folder that `--report` names gets a file as each test finishes, and the reports at the end.

- `report.html` is the page to open. It has the table of engines. For each cause of failure it shows
  a timeline, each token's difference from Hugging Face, and both texts.
- `report.json` has the results for programs. Its keys are `format` (which is 1), `complete`,
  `summary`, `left`, `versions`, `settings`, `notices`, `switches_not_turned`,
  `contradicted_claims`, `blind_spots`, `combinations` and `cases`, and for `qualify` also
  `verdict`, `quality` and `speed`.
- `support.md` and `support.json` are the support matrix, which says which features work.
- `transcripts/` has a JSON file for each test, with all that it sent and got back, written as it
  ends. `run.json` has the id of every planned test, and what `--resume` compares. Both kinds of
  file are format 4, and the earlier formats still load.
- `engine-logs/ENGINE.N.log` is the whole log of an engine's Nth start. A line `===== TEST =====`
  begins each test's part.
- `repro/` has a scenario (the requests) and a script that reproduce each cause.
- `earlier/N/` has what an earlier run left in the folder.

The kit moves an earlier run aside first, so a run that is killed leaves no stale `report.json`.
Only the kit's own files move. If one of yours has the name of a report, or another run is using the
folder, the run is refused. If the disk fills up, the rest goes to a temporary folder that the
summary names.
"""

import contextlib
import hashlib
import json
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vllm_spyre_tests._base import files
from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.log import log
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._report import ownership, support_files
from vllm_spyre_tests._report.manifest import Manifest
from vllm_spyre_tests._report.ownership import MANIFEST, REPORTS, TRANSCRIPTS, transcripts_in
from vllm_spyre_tests._report.tally import Tally


def make_room(path: Path, inputs: Collection[Path] = ()) -> None:
    """Move an earlier run's files aside, except for the new run's `inputs`.

    Call this before anything slow, so that a killed run does not leave the last report as its own.
    """
    if path.is_dir():
        with _writing_to(path), _lock_of(path).acquire(blocking=False):
            ownership.set_earlier_run_aside(path, inputs)


def _lock_of(path: Path) -> FileLock:
    return FileLock(path / ".vllm-spyre-tests.lock")


@contextlib.contextmanager
def _writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except Timeout:
        raise UsageError(f"{path}: another run is writing its report here") from None
    except OSError as error:
        raise UsageError(f"{path}: cannot write a report here: {error.strerror}") from None


class ReportFolder:
    """An open, locked report folder. If a write fails, the rest goes to a temporary folder."""

    def __init__(self, path: Path, set_aside: bool = True, inputs: Collection[Path] = ()) -> None:
        self.path = path
        self.write_error = ""
        """After a failed write, this tells the user what became of the report."""
        self.manifest = Manifest()
        self._saved: list[str] = []
        self._last_number = 0
        """This is the number in the name of the last file in `transcripts/`."""
        self._lock = _lock_of(path)
        with _writing_to(path):
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
            if set_aside:
                ownership.set_earlier_run_aside(path, inputs)
                files.save(self.manifest, path / MANIFEST)
            else:
                ownership.refuse_to_replace_others(path, REPORTS)

    def delete_reports(self) -> None:
        """Delete the reports, which will be out of date. They are written again at the end."""
        for name in REPORTS:
            with contextlib.suppress(OSError):
                (self.path / name).unlink()

    def read_back(self) -> None:
        """Load the state of the run that is in the folder, in order to resume it."""
        self.manifest = files.load(Manifest, self.path / MANIFEST, "transcript")
        numbers = (path.name.partition("-")[0] for path in transcripts_in(self.path))
        self._last_number = max(
            (int(number) for number in numbers if number.isdecimal()), default=0
        )

    def update(self, **changes: Any) -> None:
        """Change fields of `run.json`."""
        self.manifest = self.manifest.but(**changes)
        self.write(lambda to: files.save(self.manifest, to / MANIFEST))

    def save(self, recording: Recording) -> None:
        self._saved.append(recording.id)
        self._last_number += 1
        name = re.sub(r"[^\w.-]+", "-", recording.id.rpartition("::")[2], flags=re.ASCII)[:150]
        digest = hashlib.sha256(recording.id.encode()).hexdigest()[:8]
        self.write(
            lambda to: files.save(
                recording, to / TRANSCRIPTS / f"{self._last_number:05}-{name}{digest}.json"
            )
        )

    def write_reports(self, tally: Tally, complete: bool) -> None:
        from vllm_spyre_tests._report import html

        def write(name: str, content: Callable[[Tally, bool], Iterable[str]]) -> None:
            self.write(lambda to: files.write_atomically(to / name, content(tally, complete)))

        write("report.json", _json)
        write("report.html", html.page)
        write("support.json", support_files.as_json)
        write("support.md", support_files.as_markdown)

    def finish(self, tally: Tally, complete: bool) -> None:
        planned = self.manifest.planned
        if planned is None and (complete or self._saved):  # `fuzz` and `judge` list no tests ahead
            planned = (*self._saved, *tally.left)
        unmeasured = tally.unmeasured
        self.update(
            complete=complete, cases=self._last_number, planned=planned, unmeasured=unmeasured
        )
        self.write_reports(tally, complete)
        self._lock.release()

    def write(self, action: Callable[[Path], None]) -> None:
        """Call `action` with the folder to write to, and again with a temporary one if it fails."""
        try:
            action(self.path)
        except OSError as error:
            failed = f"{self.path}: cannot write: {error.strerror}"
            try:
                spare = Path(tempfile.mkdtemp(prefix="vllm-spyre-tests-report-"))
                action(spare)
                self.path = spare
                self.write_error = f"{failed}. The rest of the report is in {spare}"
            except OSError:
                self.write_error = f"{failed}. The report is incomplete"
            log.info(self.write_error)


def _json(tally: Tally, complete: bool) -> Iterator[str]:
    """Yield `report.json` in pieces, so that its cases are never all in memory."""
    qualified = tally.qualifications.values()
    head = {
        "format": files.FORMAT,
        "complete": complete,
        "summary": tally.summary,
        "left": tally.left,
        "contradicted_claims": tally.contradictions,
        "blind_spots": tally.blind_spots,
        "notices": list(tally.notices),
        "switches_not_turned": tally.switches_not_turned,  # the plugin's untested variables
        "combinations": [coverage.as_json() for coverage in tally.coverage],
        "verdict": (verdict := tally.release_verdict),
        "quality": [engine.quality_as_json() for engine in qualified if verdict],
        "speed": [entry for engine in qualified for entry in engine.speed_as_json()],
        "versions": tally.versions,
        "settings": tally.settings,
    }
    yield json.dumps(head, indent=2).removesuffix("\n}") + ',\n  "cases": ['
    for index, entry in enumerate(tally.cases()):
        yield f",\n    {entry}" if index else f"\n    {entry}"
    yield "\n  ]\n}\n"
