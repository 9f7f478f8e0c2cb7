"""How `judge` grows: a report folder's transcripts, once and ten times over."""

import itertools
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import KIT, measure
from vllm_spyre_tests._base import files
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._report.folder import ReportFolder
from vllm_spyre_tests._report.ownership import transcripts_in
from vllm_spyre_tests._report.tally import Tally


def main(source: Path, folder: Path) -> None:
    transcripts = transcripts_in(source)
    measure([*KIT, "judge", source], folder)  # both sizes then find the reference's answers cached
    print("| Transcripts | Time | Peak memory |\n|---|---|---|")
    for copies in (1, 10):
        run = folder / str(copies)
        report = ReportFolder(run)
        for copy, path in itertools.product(range(copies), transcripts):
            case = files.load(Recording, path, "transcript")
            report.save(case.but(id=f"{case.id}-{copy}"))
        report.finish(Tally(), complete=True)
        result = measure([*KIT, "judge", run], folder, memory_every=0.2)
        print(
            f"| {copies * len(transcripts)} | {result.seconds:.0f} s | {result.peak_bytes / 1e6:.0f} MB |"
        )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m benchmarks.judging REPORT_FOLDER")
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]).absolute(), Path(temporary))
