"""The backend `sendnn` is for Spyre cards. It has run with a stand-in compiler, never on a card.

Its default models are pinned to the commits that the plugin's own suite uses. An engine must meet
that suite's limits as well as the kit's:

| Model | Limit against Hugging Face |
|---|---|
| Decoder | 0.08 on a greedy token's probability |
| Quantised decoder | 0.17, or 0.24 on ppc64le and 0.29 on s390x |
| Embedding | A cosine of at least 0.95 |
| Cross-encoder | 0.02 on a score, or 2% of a score above 1 |

A context (`max_model_len`) under 512, or fewer than 2 slots (`max_num_seqs`), is refused before
anything starts.

Each engine is a new process, and inherits the environment. To stop it, the kit sends SIGTERM, and
kills it if it is still there after 60 seconds. After Ctrl-C, the kill comes within a few seconds.
An engine that crashes, hangs or is killed for memory fails its own test with the cause, and the run
goes on.
"""

import math
import os
import platform
from collections.abc import Mapping, Sequence

from vllm_spyre_tests._backends import supported
from vllm_spyre_tests._backends.base import Promise
from vllm_spyre_tests._backends.core import EngineSetup
from vllm_spyre_tests._backends.on_cards import OnCards
from vllm_spyre_tests._backends.spyre import Spyre
from vllm_spyre_tests._base.terms import Mode, Tolerance

_MIN_CONTEXT = 512
_MIN_COSINE = 0.95
_QUANTIZED_LIMITS = {"ppc64le": 0.24, "s390x": 0.29}


class Sendnn(Spyre, OnCards):
    """The plugin on cards."""

    compiler = "sendnn"

    def environment(self, setup: EngineSetup) -> Mapping[str, str]:
        variables = dict(super().environment(setup))
        # In vllm-spyre, VLLM_DT_CHUNK_LEN overrules the chunk (`max_num_batched_tokens`). If it is
        # unset, the plugin gives Granite on 4 cards chunks of 1,024.
        overruled = "VLLM_DT_CHUNK_LEN" in os.environ or setup.tensor_parallel == 4
        if (
            self.legacy  # the plugin is vllm-spyre 1.x
            and overruled
            and not setup.bare  # a bare engine is left to choose its own sizes
            and setup.chunks_prefill
        ):
            variables["VLLM_DT_CHUNK_LEN"] = str(setup.shapes.chunk)
        return variables

    def shape_problem(self, setup: EngineSetup) -> str | None:
        if setup.mode is not Mode.STATIC:
            if setup.shapes.context < _MIN_CONTEXT:
                return f"a context under {_MIN_CONTEXT} can fail to compile on a card"
            if setup.shapes.slots < 2:
                return "a card needs at least 2 slots"
        return super().shape_problem(setup)

    def promises(self) -> Sequence[Promise]:
        """Return the models and sizes that the plugin lists as supported, and its limits."""
        strict = {f"{self._prefix}REQUIRE_KNOWN_CONFIG": "1"}
        model_list_file = self._listing
        listed = supported.promises(self, model_list_file, strict) if model_list_file else ()
        return [*listed, *supported.limits(self, self._prefix)]

    def tolerance(self, setup: EngineSetup, quantized: bool) -> Tolerance:
        """Return the limits of the plugin's own suite. `pooling` is for an embedding or a score."""
        if setup.kind == "embedding":  # the distance between unit vectors at that cosine
            return Tolerance(pooling=math.sqrt(2 * (1 - _MIN_COSINE)))
        if setup.kind == "scoring":
            return Tolerance(pooling=0.02)
        if quantized:
            return Tolerance(probability=_QUANTIZED_LIMITS.get(platform.machine(), 0.17))
        return Tolerance(probability=0.08)
