"""A backend that uses only the kit's public names.

So that it runs without special hardware, it describes vllm-spyre 1.10.0 on CPU in chunked mode.
"""

import math
import socket
from collections.abc import Mapping
from typing import Any

from vllm_spyre_tests import Backend, Capability, EngineSetup, Mode, Shapes


class Example(Backend):
    plugin = "vllm-spyre"
    hardware = "example"
    modes = (Mode.CHUNKED,)
    dtypes = ("float32",)
    capabilities = (Capability.RAW_LOGPROBS, Capability.SEEDED_REPLAY)
    shapes = Shapes(slots=4, context=512, block=64, chunk=128)

    def device_count(self) -> int:
        return 1

    def environment(self, setup: EngineSetup) -> Mapping[str, str]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            return {
                "VLLM_SPYRE_DYNAMO_BACKEND": "eager",
                "VLLM_SPYRE_SIMPLE_COMPILE_BACKEND": "eager",
                "VLLM_SPYRE_USE_CB": "1",
                "VLLM_SPYRE_USE_CHUNKED_PREFILL": "1",
                "MASTER_PORT": str(free.getsockname()[1]),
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
