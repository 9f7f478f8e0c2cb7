"""`check --cov` measures which lines of the plugin the engines, their workers and the servers ran.

It prints a table, and writes `.coverage` and `coverage.xml` to the working directory, for `coverage
html`.
"""

import contextlib
import json
import os
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

import coverage

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.packages import package_folder
from vllm_spyre_tests._processes import measuring


@contextlib.contextmanager
def measured(plugins: Collection[str]) -> Iterator[None]:
    """Measure the engines whose launcher (parent process) starts within this context."""
    if not (folders := [folder.resolve() for folder in map(package_folder, plugins) if folder]):
        raise UsageError("--cov measures the engines that the kit starts, and this run has none")
    with tempfile.TemporaryDirectory(prefix="vllm-coverage-") as data_folder:
        os.environ[measuring.VARIABLE] = json.dumps([data_folder, *map(str, folders)])
        try:
            yield
        finally:
            del os.environ[measuring.VARIABLE]
        try:
            _report(Path(data_folder), folders)
        except (coverage.CoverageException, OSError) as error:
            print(f"no coverage of the plugin: {error}")


def _report(data_folder: Path, folders: list[Path]) -> None:
    data_file, xml = Path(".coverage").absolute(), Path("coverage.xml").absolute()
    data = coverage.CoverageData(data_file)
    data.erase()
    data.add_lines({str(path): [] for folder in folders for path in folder.rglob("*.py")})
    for process_data in data_folder.glob("*.json"):
        data.add_lines(json.loads(process_data.read_bytes()))
    with contextlib.chdir(folders[0].parent):  # the reports' paths are relative to this folder
        combined = coverage.Coverage(data_file=data_file, config_file=False)
        combined.load()
        combined.xml_report(outfile=str(xml), ignore_errors=True)
        combined.report(skip_empty=True, ignore_errors=True, precision=1)
    print(f"coverage: {data_file} and {xml.name}. `coverage html` shows the lines")
