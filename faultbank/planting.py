"""A scratch copy of the installed plugin, with one fault in it at a time."""

import contextlib
import importlib.util
import shutil
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from vllm_spyre_tests._data.base import Record
from vllm_spyre_tests._data.terms import FRACTION_BITS, Precision

_MODELS = {
    "embedding": "ibm-granite/granite-embedding-30m-english",
    "scoring": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


class Fault(Record):
    """A few edits to one file of a plugin, and what the kit should make of them."""

    id: str
    what: str
    try_first: str = ""
    under_the_rounding_of: tuple[Precision, ...] = ()
    """The formats whose own rounding is as large as the fault, so that it may be missed."""
    plugin: str = "vllm-spyre"
    backend: str = "eager"
    mode: str
    area: str
    part: Literal["decoder", "server", "embedding", "scoring"] = "decoder"
    on_model: str | None = None
    file: str
    edits: tuple[tuple[str, str], ...]

    @property
    def model(self) -> str:
        return self.on_model or _MODELS.get(self.part, "tiny-llama")

    @property
    def selection(self) -> str:
        return "server and not multi" if self.part == "server" else "not server and not multi"


def bank() -> dict[str, Fault]:
    paths = sorted(Path(__file__).parent.glob("*faults.toml"))
    listed = [fault for path in paths for fault in tomllib.loads(path.read_text())["faults"]]
    return {fault["id"]: Fault.model_validate(fault) for fault in listed}


def copy_plugin(parent: Path, package: str = "vllm_spyre") -> Path:
    """The copy's folder. Put `parent` on PYTHONPATH to have it tested."""
    spec = importlib.util.find_spec(package)
    assert spec, f"{package} is not installed"
    assert spec.origin
    ignore = shutil.ignore_patterns("__pycache__")
    return Path(shutil.copytree(Path(spec.origin).parent, parent / package, ignore=ignore))


@contextlib.contextmanager
def planted(fault: Fault, plugin: Path) -> Iterator[None]:
    path = plugin / fault.file
    text = original = path.read_text()
    for old, new in fault.edits:
        assert old in text, f"{fault.id}: {fault.file} does not contain {old!r}"
        text = text.replace(old, new, 1)
    try:
        _write(path, text)
        yield
    finally:
        _write(path, original)


def round_like(precision: Precision, plugin: Path) -> None:
    """From now on, the models of this copy of vllm-spyre round to this format."""
    source = Path(__file__).with_name("rounding.py.txt").read_text()
    _write(plugin / "rounding.py", source.replace("FRACTION_BITS", str(FRACTION_BITS[precision])))
    runner = plugin / "v1/worker/spyre_model_runner.py"
    _write(runner, runner.read_text() + "\nimport vllm_spyre.rounding\n")


def _write(path: Path, text: str) -> None:
    path.write_text(text)
    Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)
