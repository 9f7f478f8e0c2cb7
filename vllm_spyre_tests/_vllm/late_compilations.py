"""Read vLLM's log for compilations after warm-up."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._processes.children import Child
from vllm_spyre_tests._records.transcripts import EngineFacts, Output
from vllm_spyre_tests._vllm.base import Observer

_COMPILED = re.compile(r"\[vllm-spyre-tests\] torch compiled (\S+) of (.+?\.py):(\d+)")
_KERNEL = re.compile(r"\[vllm-spyre-tests\] (Triton compiled \S+)")
_MODEL_FUNCTIONS = ("forward", "torch_dynamo_resume_in_forward")
"""After a break in its graph, torch names the rest of a function in the second way."""


class Compilations(Observer):
    """Finds the compilations while requests run: the backend's, or else torch's and Triton's.

    It also has the backend count the images that the log shows to be encoded.
    """

    name = "compilations"

    def __init__(self, spec: EngineSpec, child: Child, facts: EngineFacts) -> None:
        self._spec, self._child, self._plugin = spec, child, facts.platform.partition(".")[0]
        self.start = child.log_size()

    def read(self, outputs: Sequence[Output]) -> dict[str, Any]:
        log, spec = self._child.log(self.start, whole=True), self._spec
        by_torch = list(_compiled_by_torch(log, self._plugin, spec.options.no_speedups))
        if spec.backend.compiles_each_length and not spec.options.no_speedups:
            by_torch = []
        by_triton = dict.fromkeys(_KERNEL.findall(log) if spec.options.no_speedups else ())
        found = {"compilations": spec.backend.compilations(log) or [*by_torch, *by_triton]}
        return found | {"encodings": spec.backend.encodings(log) if spec.setup.multimodal else None}


def _compiled_by_torch(log: str, plugin: str, with_helpers: bool) -> Iterator[str]:
    """Describe what the log shows torch to have compiled, of the model and of the package `plugin`.

    With `with_helpers`, every other function counts too.
    """
    for function, path, line in dict.fromkeys(_COMPILED.findall(log)):
        is_the_plugins = plugin != "vllm" and f"/{plugin}/" in path
        is_the_model = function.partition("_at_")[0] in _MODEL_FUNCTIONS
        if with_helpers or is_the_plugins or is_the_model:
            yield f"torch compiled {function} ({path.rpartition('/')[2]}:{line})"
