"""Find out which platform vLLM picks here.

A child process asks vLLM, and tries which configurations the platform accepts, with no engine. The
answer is kept on disk. Modes are ways of batching, and shapes are sizes such as `max_model_len`.
"""

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from vllm_spyre_tests._backends import plugins
from vllm_spyre_tests._base.cache import shared_cache
from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.packages import package_files
from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._base.terms import Capability, Dtype, Mode, Shapes
from vllm_spyre_tests._processes.containment import CONTAINED
from vllm_spyre_tests._records.support import State
from vllm_spyre_tests._records.transcripts import EngineFacts

_CHILD_MODULE = "vllm_spyre_tests._vllm.platform_child"
_CHILD_TIMEOUT = 600
_RELEVANT_VARIABLES = re.compile(
    r"VLLM_(?!SPYRE_TEST|API_KEY).*|PYTHONPATH|.*(VISIBLE|AFFINITY|_DEVICES).*"
)
_OUR_CODE = (
    "_vllm/platform_child.py",
    "_vllm/fitting.py",
    "_vllm/refusals.py",
    "_backends/native.py",
    "_backends/platform.py",
)


class FeatureTrial(Record):
    """How the kit finds the dtypes in which a platform runs a feature."""

    quantized: bool = False
    """If true, the trial has a model with quantised weights."""
    switch: str | None = None
    """This argument of `vllm.LLM` turns the feature on."""
    value: Any = True
    """The argument gets this value."""
    only_for_vendors: bool = False
    """If true, vLLM's own platforms are known to have the feature."""
    config: str | None = None
    """This part of `VllmConfig` must then be set, or the platform has turned the feature off."""
    platform_method: str | None = None
    """A platform that has the feature implements this method."""


FEATURE_TRIALS = {
    Capability.LORA: FeatureTrial(
        switch="enable_lora", config="lora_config", platform_method="get_punica_wrapper"
    ),
    Capability.QUANTIZED: FeatureTrial(quantized=True),
    Capability.SPECULATION: FeatureTrial(
        switch="speculative_config",
        value={"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2},
        config="speculative_config",
        only_for_vendors=True,
    ),
    Capability.KV_TRANSFER: FeatureTrial(
        switch="kv_transfer_config",
        value={"kv_connector": "ExampleConnector", "kv_role": "kv_both"},
        config="kv_transfer_config",
        only_for_vendors=True,
    ),
    Capability.PIPELINE: FeatureTrial(
        switch="pipeline_parallel_size", value=2, only_for_vendors=True
    ),
}


class Platform(Record):
    """What vLLM's `current_platform` says of itself, and which configurations it accepts."""

    name: str
    distribution: str
    hardware: str
    """This is "cpu", "gpu", "spyre", or the platform's own word for its device."""
    devices: int = 1
    device_variables: tuple[str, ...] = ()
    """These environment variables select devices."""
    memory: int = 0
    """One device has this many bytes. It is 0 if the platform does not say."""
    offers: tuple[Capability, ...] = ()
    """The platform implements the `platform_method` of these features in `FEATURE_TRIALS`."""
    unloaded_plugins: dict[str, str] = {}
    """This says why vLLM did not pick each of the other installed plugins."""

    dtypes: tuple[Dtype, ...]
    """The dtype that the platform prefers comes first."""
    modes: tuple[Mode, ...] = (Mode.CONTINUOUS, Mode.CHUNKED, Mode.PREFIX)
    swapped: tuple[Dtype | Mode, ...] = ()
    """The platform accepts these, and silently runs another in their place."""
    feature_dtypes: dict[Capability, tuple[Dtype, ...]] = {}
    declined: dict[str, State] = {}
    """The platform refuses or ignores these features. The keys are their names in the report."""
    shapes: Shapes | None = None
    limited_sizes: tuple[str, ...] = ()
    """The platform refuses vLLM's own default for these shapes."""
    facts: EngineFacts | None = None
    """These are the scheduler and sizes of the first configuration that the platform accepted."""

    def __str__(self) -> str:
        devices = "" if self.hardware == "cpu" else f" {self.devices} x"
        parts = [f"{self.name} from {self.distribution}, on{devices} {self.hardware}"]
        if facts := self.facts:
            scheduler = facts.scheduler.rpartition(".")[2] or "vLLM's scheduler"
            graphs = "eager" if facts.eager else "with graphs"
            parts.append(f"blocks of {facts.block}, {graphs}, {scheduler}")
        if self.swapped:
            parts.append(f"it silently replaces {', '.join(self.swapped)}")
        parts += [f"{name} {state}" for name, state in self.declined.items()]
        return "; ".join(parts)


def active(tries: bool = True) -> Platform:
    """Return the platform that vLLM picks, or raise `UsageError` if there is none.

    With `tries`, the child also finds the dtypes, modes and sizes that it takes, by passing a fixed
    set of configurations through its checks. The answer is cached, unless it is an error or an
    installed plugin did not load.
    """
    if answer := shared_cache().get(question := [tries, _cache_key()]):
        return Platform.model_validate(answer)
    if not (found := _ask(tries)).unloaded_plugins:
        shared_cache().put(question, found.compact())
    return found


def tpu_chips(dev: Path) -> int:
    """Count TPU chips by their files in `/dev`, since Google's plugin opens them to count them."""
    if visible := os.environ.get("TPU_VISIBLE_CHIPS"):
        return len(visible.split(","))
    return len([*dev.glob("accel[0-9]*")] or [*dev.glob("vfio/[0-9]*")])


def _cache_key() -> str:
    """Return what the answer depends on: packages, source files, variables and devices."""
    paths = [Path(__file__).parents[1] / name for name in _OUR_CODE]
    for _, point in plugins.installed():
        paths += [p for p in package_files(point.module.partition(".")[0]) if p.suffix == ".py"]
    code = b"".join(path.read_bytes() for path in paths)
    # Any quoted upper-case name in that code may be an environment variable that it reads.
    named = {name.decode() for name in re.findall(rb"""["']([A-Z][A-Z\d_]+)["']""", code)}
    site_packages = [Path(p) for p in sys.path if p.endswith("-packages") and Path(p).exists()]
    facts = [
        hashlib.sha256(code).hexdigest(),
        [(str(path), path.stat().st_mtime_ns) for path in site_packages],
        sorted(
            (k, v) for k, v in os.environ.items() if k in named or _RELEVANT_VARIABLES.fullmatch(k)
        ),
        os.uname(),
        sorted(path.name for path in Path("/dev").iterdir()),
    ]
    return repr(facts)


def _ask(tries: bool) -> Platform:
    with tempfile.NamedTemporaryFile() as answer:
        try:
            result = subprocess.run(
                [sys.executable, "-P", "-m", _CHILD_MODULE, answer.name, *["--try"] * tries],
                env=os.environ | CONTAINED,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_CHILD_TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            raise UsageError(f"vLLM did not name its platform in {_CHILD_TIMEOUT} s") from None
        if text := answer.read():
            return Platform.model_validate_json(text)
    cause = result.stderr.strip().rpartition("\n")[2] or "its process ended"
    installed = ", ".join(name for name, _ in plugins.installed() if name not in cause)
    raise UsageError(f"vLLM has no usable platform{installed and f', with {installed}'}: {cause}")
