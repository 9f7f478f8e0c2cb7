"""The backend `rehearsal` runs the plugin's code for Spyre cards on CPU, with a stand-in compiler.

It runs float16, warm-up, `torch.compile` and the plugin's checks of its environment, with the
models of `[hardware.cpu]`. Every report says that no card ran.

The stand-in for `torch_sendnn` rounds each operation's result to nearest, to the card's 9 fraction
bits. It also counts graphs: an engine that compiles none fails to start, and a compilation after
warm-up fails its test with the Dynamo guard that broke.

A rehearsal cannot show whether the real compiler accepts a graph, what a card's kernels compute, or
how fast they are.
"""

# The stand-in keeps torch's range of exponents, and treats attention as one operation.
#
# Only this backend's engines have the stand-in on their `PYTHONPATH`, so every other process still
# finds a real `torch_sendnn`.

import re
from collections.abc import Mapping, Sequence

from vllm_spyre_tests._backends.on_cards import WithoutCards
from vllm_spyre_tests._backends.sendnn import Sendnn
from vllm_spyre_tests._backends.spyre import OnCpu

_LATE_GRAPH = re.compile(r"\[rehearsal\] (graph \d+ was compiled after warm-up: .*)")


class Rehearsal(WithoutCards, OnCpu, Sendnn):
    """The cards' backend `sendnn` with no card."""

    runs_by_default = False
    start_timeout = 1800.0

    def import_environment(self) -> Mapping[str, str]:
        # Only with the cache on does the plugin check that the compiler got its settings.
        return {**super().import_environment(), "TORCH_SENDNN_CACHE_ENABLE": "1"}

    def start_problem(self, log: str) -> str | None:
        if "[rehearsal] graph " not in log:
            return "the plugin handed no graph to the card's compiler, so it would not use a card"
        return None

    def compilations(self, log: str) -> Sequence[str]:
        return list(dict.fromkeys(_LATE_GRAPH.findall(log)))  # every worker logs the same ones
