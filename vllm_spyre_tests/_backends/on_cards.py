"""What the backends of both Spyre plugins share: the use of cards, and doing without them."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from vllm_spyre_tests._backends import cards
from vllm_spyre_tests._backends.base import Backend
from vllm_spyre_tests._backends.core import EngineSetup, ranks_on_cpu
from vllm_spyre_tests._base.terms import Dtype, Precision

STAND_IN = Path(__file__).with_name("stand_in")
"""This folder holds the stand-ins for `torch_sendnn` and `torch_spyre`."""


class OnCards(Backend):
    """A backend whose engines run on Spyre cards."""

    hardware = "spyre"
    dtypes: Sequence[Dtype] = ("float16",)
    costly_starts = True
    start_timeout, step_timeout, stop_timeout = 7200.0, 600.0, 60.0

    def unavailable(self) -> str | None:
        return super().unavailable() or (cards.why_none() if self.hardware == "spyre" else None)

    def precision(self, setup: EngineSetup) -> Precision:
        return "dlfloat16"  # the card's 16-bit format, with 9 fraction bits

    def device_count(self) -> int:
        return len(cards.present())

    def notices(self) -> Sequence[str]:
        return cards.notices()

    def claim_devices(
        self, count: int, timeout: float, say: Callable[[str], None]
    ) -> contextlib.AbstractContextManager[Mapping[str, str]]:
        return cards.claim(count, timeout, say)

    def met_busy_device(self, log: str) -> bool:
        return cards.was_busy(log)


class WithoutCards(Backend):
    """Put this before a backend for cards. It then looks for none, locks none and opens none."""

    hardware = "cpu"

    def device_count(self) -> int:
        return ranks_on_cpu()

    def import_environment(self) -> Mapping[str, str]:
        path = [str(STAND_IN), os.environ.get("PYTHONPATH", "")]
        return {
            **super().import_environment(),
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # or torch would start a real runtime
        }

    def notices(self) -> Sequence[str]:
        return [
            "NO CARD RAN: rehearsal is the plugin's card path on CPU, with a stand-in for the "
            "card's compiler."
        ]

    def claim_devices(
        self, count: int, timeout: float, say: Callable[[str], None]
    ) -> contextlib.AbstractContextManager[Mapping[str, str]]:
        return contextlib.nullcontext({})
