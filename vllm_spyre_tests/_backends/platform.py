"""Which platform vLLM picks here. A child process asks it, and the answer is kept on disk."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from vllm_spyre_tests._base.cache import shared_cache
from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._base.terms import Dtype
from vllm_spyre_tests._processes.containment import CONTAINED

_ASKER = "vllm_spyre_tests._vllm.platform_child"
_PATIENCE = 300
_SELECTS = re.compile(r"VLLM_TARGET_DEVICE|VLLM_PLUGINS|PYTHONPATH|.*(VISIBLE|AFFINITY|_DEVICES).*")


class Platform(Record):
    """What vLLM's `current_platform` says of itself."""

    name: str
    distribution: str
    hardware: str
    """ "cpu", "gpu", or the platform's own word for its device."""
    devices: int = 1
    device_variable: str = ""
    """The one that selects devices."""
    memory: int = 0
    """Of one device, in bytes. 0 if it does not say."""
    dtypes: tuple[Dtype, ...]
    blocks: tuple[int, ...] = ()
    """The usual block sizes that its attention takes. Empty if it does not say."""
    has_lora: bool = False

    def __str__(self) -> str:
        devices = "" if self.hardware == "cpu" else f" {self.devices} x"
        blocks = ", ".join(map(str, self.blocks)) or "any size"
        return (
            f"{self.name} from {self.distribution}, on{devices} {self.hardware}; "
            f"{', '.join(self.dtypes)}; blocks of {blocks}"
        )


def active() -> Platform:
    """Raises `UsageError` if vLLM finds none. That answer is not kept."""
    if not (answer := shared_cache().get(question := _circumstances())):
        shared_cache().put(question, answer := _ask().compact())
    return Platform.model_validate(answer)


def _circumstances() -> str:
    """What the answer depends on: packages, variables, devices and this code."""
    code = Path(__file__).parent.with_name("_vllm") / "platform_child.py"
    places = [Path(p) for p in sys.path if p.endswith("-packages") and Path(p).exists()]
    facts = [
        [(str(path), path.stat().st_mtime_ns) for path in (code, *places)],
        sorted(item for item in os.environ.items() if _SELECTS.fullmatch(item[0])),
        os.uname(),
        sorted(path.name for path in Path("/dev").iterdir()),
    ]
    return repr(facts)


def _ask() -> Platform:
    with tempfile.NamedTemporaryFile() as answer:
        try:
            result = subprocess.run(
                [sys.executable, "-P", "-m", _ASKER, answer.name],
                env=os.environ | CONTAINED,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_PATIENCE,
            )
        except subprocess.TimeoutExpired:
            raise UsageError(f"vLLM did not name its platform in {_PATIENCE} s") from None
        if text := answer.read():
            return Platform.model_validate_json(text)
    cause = result.stderr.strip().rpartition("\n")[2] or "its process ended"
    raise UsageError(f"vLLM names no platform: {cause}")
