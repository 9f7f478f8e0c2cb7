"""The files in `repro/` that reproduce one cause of failure."""

import hashlib
import re
import shutil
from pathlib import Path

from vllm_spyre_tests._base import files
from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._records.images import Image
from vllm_spyre_tests._records.scenarios import Scenario
from vllm_spyre_tests._report.ownership import REPRO


def name_for(test_id: str) -> str:
    test = re.sub(r"\W+", "_", test_id.rpartition("::")[2].partition("[")[0], flags=re.ASCII)
    # The name must not start with `test_`, or pytest would collect the script.
    return f"{test.removeprefix('test_')[:80]}-{hashlib.sha256(test_id.encode()).hexdigest()[:8]}"


class Repro(Record):
    """A scenario (requests with their timing) and a script that runs it. Either may be missing."""

    name: str
    scenario: Scenario | None
    script: str | None
    folders: dict[str, str]
    """These generated models are copied beside the script. Each name maps to its source's path."""
    images: dict[str, Image]
    """These images are saved beside the script, each under its name."""

    @property
    def files(self) -> list[str]:
        contents = {".json": self.scenario, ".py": self.script}
        return [f"{REPRO}/{self.name}{suffix}" for suffix, content in contents.items() if content]

    def write(self, report: Path) -> None:
        stem = report / REPRO / self.name
        if self.scenario:
            files.save(self.scenario, stem.with_suffix(".json"))
        if self.script:
            files.write_atomically(stem.with_suffix(".py"), self.script)
            for name, source in self.folders.items():
                shutil.copytree(source, stem / name, dirs_exist_ok=True)
            for name, image in self.images.items():
                stem.mkdir(exist_ok=True)
                image.pixels().save(stem / name)
