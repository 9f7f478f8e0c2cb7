"""A scratch copy of the installed plugin, with one fault in it at a time."""

import contextlib
import importlib.util
import shutil
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from vllm_spyre_tests._data.base import Record

_MODELS = {
    "embedding": "ibm-granite/granite-embedding-30m-english",
    "scoring": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


class Fault(Record):
    id: str
    what: str
    mode: str
    area: str
    part: Literal["decoder", "server", "embedding", "scoring"] = "decoder"
    file: str
    edits: tuple[tuple[str, str], ...]

    @property
    def model(self) -> str:
        return _MODELS.get(self.part, "tiny-llama")

    @property
    def selection(self) -> str:
        return "server and not multi" if self.part == "server" else "not server and not multi"


def bank() -> dict[str, Fault]:
    listed = tomllib.loads(Path(__file__).with_name("faults.toml").read_text())["faults"]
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


def _write(path: Path, text: str) -> None:
    path.write_text(text)
    Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)
