"""A scratch copy of the installed plugin, with one fault in it at a time."""

import contextlib
import importlib.util
import shutil
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args

from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._base.terms import FRACTION_BITS, Dtype, Precision
from vllm_spyre_tests._models import locate, zoo

_MODELS = {
    "embedding": "ibm-granite/granite-embedding-30m-english",
    "scoring": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
_OfStarts = Literal["startup", "switches", "interface", "combinations", "compilation"]
_OfDeployments = Literal["multi", "ray", "data_parallel", "kv_transfer", "control", "resources"]


class Patch(Record):
    """A few edits to one file of a plugin."""

    id: str
    file: str
    library: str | None = None
    """The package under the plugin that has the file."""
    edits: tuple[tuple[str, str], ...]


class Fault(Patch):
    """A patch that does harm, and what the kit should make of it."""

    what: str
    after_fixing: str | None = None
    """A known failure that would hide it. `fixes.toml` has the cure."""
    try_first: str = ""
    under_the_rounding_of: tuple[Precision, ...] = ()
    """The formats whose own rounding is as large as the fault, so that it may be missed."""
    stops_the_start: bool = False
    """A failed start counts as a catch."""
    blinds: bool = False
    """It keeps the kit from seeing something, so the catch is an exit with 5. Without `try_first`,
    that takes a whole run of its model and mode.
    """
    fewest_requests: int = 1
    """That can show it, and so the least that the fuzzer's finding can be shrunk to."""
    plugin: str = "vllm-spyre"
    versions: str = ""
    """Of that plugin, where the stacks have several."""
    backend: str = "eager"
    mode: str = "prefix"
    area: str
    location: dict[str, str | int] | None = None
    """For a fault inside the model. Without a `position`, any will do."""
    part: Literal["decoder", "server", "embedding", "scoring", _OfStarts, _OfDeployments] = (
        "decoder"
    )
    on_model: str | None = None
    dtype: Dtype | None = None
    """The only one in which its code runs, or in which it is small."""

    @property
    def model(self) -> str:
        return self.on_model or _MODELS.get(self.part, "tiny-llama")

    def is_at(self, location: dict[str, str | int | None]) -> bool:
        wanted = {"layer": None, **(self.location or {})}
        return all(location[key] == value for key, value in wanted.items())

    @property
    def is_of_starts(self) -> bool:
        """The default run must catch it by that marker's tests, and it may stop an engine's start."""
        return self.part in get_args(_OfStarts)

    @property
    def is_of_deployments(self) -> bool:
        """Only the tests with that marker can catch it."""
        return self.part in get_args(_OfDeployments)

    @property
    def is_of_an_architecture(self) -> bool:
        return bool(self.model in zoo.NAMES or locate.type_of(self.model))

    @property
    def selection(self) -> str:
        if self.is_of_starts:
            return f"{self.part} and not slow"
        if self.is_of_deployments:
            return (
                self.part
                if self.part in ("multi", "ray", "data_parallel")
                else f"{self.part} and not (server or multi)"
            )
        if self.is_of_an_architecture:
            return "(architecture or multimodal or recurrent) and not multi"
        return "server and not multi" if self.part == "server" else "not server and not multi"


def bank() -> dict[str, Fault]:
    paths = sorted(Path(__file__).parent.glob("*faults.toml"))
    listed = [fault for path in paths for fault in tomllib.loads(path.read_text())["faults"]]
    return {fault["id"]: Fault.model_validate(fault) for fault in listed}


def fix_for(fault: Fault) -> Patch | None:
    if not fault.after_fixing:
        return None
    fixes = tomllib.loads(Path(__file__).with_name("fixes.toml").read_text())
    return Patch(id=fault.after_fixing, **fixes[fault.after_fixing])


def copy_plugin(parent: Path, package: str = "vllm_spyre") -> Path:
    """The copy's folder. Put `parent` on PYTHONPATH to have it tested."""
    spec = importlib.util.find_spec(package)
    assert spec, f"{package} is not installed"
    assert spec.origin
    ignore = shutil.ignore_patterns("__pycache__")
    original = Path(spec.origin).parent
    return Path(shutil.copytree(original, parent / package, ignore=ignore, copy_function=_copy))


def _copy(source: str, copy: str) -> None:
    """vLLM's kernels are large, and are never edited."""
    if source.endswith(".so"):
        Path(copy).symlink_to(source)
    else:
        shutil.copy2(source, copy)


@contextlib.contextmanager
def planted(patch: Patch, plugin: Path) -> Iterator[None]:
    """A library is copied beside the plugin for as long as the patch stands."""
    folder = copy_plugin(plugin.parent, patch.library) if patch.library else plugin
    path = folder / patch.file
    text = original = path.read_text()
    for old, new in patch.edits:
        assert old in text, f"{patch.id}: {patch.file} does not contain {old!r}"
        text = text.replace(old, new, 1)
    try:
        _write(path, text)
        yield
    finally:
        _write(path, original)
        if patch.library:
            shutil.rmtree(folder)


def round_like(precision: Precision, plugin: Path, rough: bool = False) -> None:
    """From now on, the models of this copy of vllm-spyre round to this format.

    With `rough`, their products truncate and their exponential is approximate, as on some devices.
    """
    source = Path(__file__).with_name("rounding.py.txt").read_text().replace("IS_ROUGH", str(rough))
    _write(plugin / "rounding.py", source.replace("FRACTION_BITS", str(FRACTION_BITS[precision])))
    runner = plugin / "v1/worker/spyre_model_runner.py"
    _write(runner, runner.read_text() + "\nimport vllm_spyre.rounding\n")


def _write(path: Path, text: str) -> None:
    path.write_text(text)
    Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)
