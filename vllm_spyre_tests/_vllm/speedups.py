"""Changes to a forked engine's process that save time and leave its answers as they are.

One engine of each run gets none of them, so that what they pass over is still run and judged.
"""

import functools
import gc
import importlib.metadata
import mmap
import multiprocessing
import os
import time
from collections.abc import Callable
from typing import Any

_POLL_SECONDS = 0.001
_MIN_LAZY_ELEMENTS = 2**27


def for_a_fork() -> None:
    _keep_forking()
    # vLLM's processes spin while they wait for each other, on cores that other engines need.
    os.sched_yield = functools.partial(time.sleep, _POLL_SECONDS)
    # vLLM reads the metadata of every installed package anew for each request.
    vars(importlib.metadata)["entry_points"] = functools.cache(importlib.metadata.entry_points)
    _inspect_models_in_a_fork()


def for_vllms_cpu_platform() -> None:
    """These apply only with `enforce_eager`, and never to a vendor's plugin."""
    import torch

    # Even then, vLLM compiles small functions of its own, and its proposer of n-grams, at some
    # seconds for each engine.
    torch.compiler.set_stance("force_eager")
    os.environ.setdefault("NUMBA_DISABLE_JIT", "1")
    # As it shuts down, vLLM would collect garbage among all the modules that the launcher imported.
    gc.unfreeze = lambda: None
    _zero_the_cache_lazily()


def _keep_forking() -> None:
    """Make vLLM fork its workers. Its CPU platform would spawn them, and each would import vLLM."""
    from vllm import envs

    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"


def _inspect_models_in_a_fork() -> None:
    """vLLM reads an architecture that it has not cached in a new Python, which imports vLLM again."""
    from vllm.model_executor.models import registry

    def in_a_fork(read: Callable[[], Any]) -> Any:
        answers, sender = multiprocessing.Pipe(duplex=False)
        if not (pid := os.fork()):
            try:
                sender.send(read())
            finally:
                os._exit(0)
        sender.close()
        try:
            return answers.recv()
        except EOFError:  # It failed, and vLLM's own way gives vLLM's own error.
            return in_a_new_python(read)
        finally:
            os.waitpid(pid, 0)

    if in_a_new_python := vars(registry).get("_run_in_subprocess"):
        vars(registry)["_run_in_subprocess"] = in_a_fork


def _zero_the_cache_lazily() -> None:
    """Take the KV cache from pages that the kernel zeroes when they are first used.

    A tiny model uses few of them, and `torch.zeros` would write a whole GiB at each start.
    """
    import torch

    plain = torch.zeros

    def zeros(*size: Any, **options: Any) -> Any:
        is_large = len(size) == 1 and isinstance(size[0], int) and size[0] >= _MIN_LAZY_ELEMENTS
        if is_large and options == {"dtype": torch.int8, "device": torch.device("cpu")}:
            pages = mmap.mmap(-1, size[0], flags=mmap.MAP_PRIVATE)
            return torch.frombuffer(pages, dtype=torch.int8)
        return plain(*size, **options)

    torch.zeros = zeros
