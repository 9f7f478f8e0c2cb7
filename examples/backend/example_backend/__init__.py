"""A backend and a check that use only the kit's public names.

So that it runs without special hardware, it describes vllm-spyre 1.10.0 on CPU in chunked mode.
"""

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vllm_spyre_tests import (
    Backend,
    Capability,
    DevicesBusy,
    EngineSetup,
    Evidence,
    Mode,
    Result,
    Shapes,
    check,
)


class Example(Backend):
    """One device, which one engine at a time may hold."""

    plugin = "vllm-spyre"
    hardware = "example"
    modes = (Mode.CHUNKED,)
    dtypes = ("float32",)
    capabilities = (Capability.RAW_LOGPROBS, Capability.SEEDS, Capability.SEEDED_REPLAY)
    shapes = Shapes(slots=4, context=512, block=64, chunk=128)
    configuration = Path(__file__).with_name("defaults.toml")
    env_rendezvous = True
    caps_max_tokens = False

    def device_count(self) -> int:
        return 1

    @contextlib.contextmanager
    def claim_devices(
        self, count: int, timeout: float, say: Callable[[str], None]
    ) -> Iterator[Mapping[str, str]]:
        lock = FileLock(Path(tempfile.gettempdir(), "example-device-0.lock"))
        try:
            lock.acquire(timeout)
        except Timeout:
            raise DevicesBusy(
                f"waited {timeout:g} s for device 0, which another run holds"
            ) from None
        try:
            yield {"EXAMPLE_DEVICE": "0"}
        finally:
            lock.release()

    def environment(self, setup: EngineSetup) -> Mapping[str, str]:
        return {
            "VLLM_SPYRE_DYNAMO_BACKEND": "eager",
            "VLLM_SPYRE_SIMPLE_COMPILE_BACKEND": "eager",
            "VLLM_SPYRE_USE_CB": "1",
            "VLLM_SPYRE_USE_CHUNKED_PREFILL": "1",
        }

    def engine_args(self, setup: EngineSetup) -> Mapping[str, Any]:
        return {
            name: value
            for name, value in super().engine_args(setup).items()
            if name != "block_size"
        }

    def room(self, setup: EngineSetup, prompt_length: int) -> int:
        """This plugin pads each prompt to whole blocks."""
        block = setup.shapes.block
        return setup.shapes.context - math.ceil(prompt_length / block) * block


@check(codes=["prefill.shared"], area="scheduler", needs=["scheduler"], backends=["example"])
def lone_prefill(evidence: Evidence) -> Result | None:
    """This device's prefill graph has one row, so a prompt must have its step to itself."""
    prefills = [step for step in evidence.transcript.steps if step.prefilled]
    result = Result(tokens=sum(step.tokens for step in prefills))
    for step in prefills:
        if len(step.ran) > 1:
            result.fail(None, "prefill.shared", f"step {step.number} ran requests {step.ran}")
    return result if prefills else None
