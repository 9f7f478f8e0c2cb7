"""The Spyre plugin on real cards. Written from the plugin's source; it has not run on a card."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence

from vllm_spyre_tests import Dtype, EngineSetup, Mode, Precision, Tolerance
from vllm_spyre_tests._backends import cards
from vllm_spyre_tests._backends.spyre import Spyre

_SHORTEST_CONTEXT = 512


class Sendnn(Spyre):
    """The plugin on cards."""

    compiler = "sendnn"
    costly_starts = True
    hardware = "spyre"
    dtypes: Sequence[Dtype] = ("float16",)
    start_timeout = 7200.0
    step_timeout = 600.0

    def unavailable(self) -> str | None:
        return super().unavailable() or cards.why_none()

    def device_count(self) -> int:
        return len(cards.present())

    def shape_problem(self, setup: EngineSetup) -> str | None:
        shapes = setup.shapes
        if setup.mode is not Mode.STATIC:
            cap = os.environ.get("VLLM_DT_MAX_BATCH_TKV_LIMIT", "")
            if shapes.context < _SHORTEST_CONTEXT:
                return f"a context under {_SHORTEST_CONTEXT} can fail to compile on a card"
            if shapes.slots < 2:
                return "a card needs at least 2 slots"
            if cap.isdigit() and shapes.slots * shapes.context > int(cap):
                return f"slots x context exceeds VLLM_DT_MAX_BATCH_TKV_LIMIT ({cap})"
        return super().shape_problem(setup)

    def precision(self, setup: EngineSetup) -> Precision:
        return "dlfloat16"

    def tolerance(self, setup: EngineSetup, quantized: bool) -> Tolerance:
        """The limits of the plugin's own suite."""
        return Tolerance(probability=0.17 if quantized else 0.08)

    def notices(self) -> Sequence[str]:
        compute, device = os.environ.get("FLEX_COMPUTE"), os.environ.get("FLEX_DEVICE")
        if compute != "SENTIENT":
            return [
                f"THE SIMULATOR WOULD RUN, NOT THE CARD: FLEX_COMPUTE is {compute or 'unset'}. "
                "Real hardware needs FLEX_COMPUTE=SENTIENT and FLEX_DEVICE=PF."
            ]
        if device != "PF":
            return [f"FLEX_DEVICE is {device or 'unset'}. Real hardware needs FLEX_DEVICE=PF."]
        return ()

    def claim_devices(
        self, count: int, timeout: float, say: Callable[[str], None]
    ) -> contextlib.AbstractContextManager[Mapping[str, str]]:
        return cards.claim(count, timeout, say)
