"""An engine should compile nothing once it has started, since a compilation stalls its requests.

On every engine, a test fails if `torch.compile` compiled the model or a function of the plugin
while requests ran. A backend can also report what its own compiler logs.

One engine of a default run is held to more. It starts without the settings by which the kit saves
time, first with empty compile caches and then with warm ones. On that engine, the small functions
that vLLM compiles on first use count too, and so does each kernel that Triton 3.4 or later
compiles.
"""

# Each of an engine's processes logs every function that `torch.compile` compiles. vLLM's own small
# functions, such as the one that ranks logprobs, are alike on every engine, and some backends turn
# their compilation off to save time. Triton is watched because a GPU's kernels do not go through
# `torch.compile`.

import contextlib
import functools
import importlib
import os
from types import CodeType
from typing import Any

from vllm_spyre_tests._processes.containment import call_in_spawned_workers


@functools.cache
def announce_from_now_on() -> None:
    """Have this process, and every worker that it starts, log what torch and Triton compile."""
    call_in_spawned_workers(announce_from_now_on)
    importlib.import_module("vllm")  # it sets variables that torch reads on import
    from torch._dynamo.convert_frame import register_bytecode_hook

    register_bytecode_hook(_announce)
    with contextlib.suppress(ImportError):
        from triton import knobs

        knobs.compilation.listener = functools.partial(_announce_kernel, knobs.compilation.listener)


def _announce(code: CodeType, _: CodeType) -> None:
    """Write the line that `logs.py` looks for."""
    place = f"{code.co_name} of {code.co_filename}:{code.co_firstlineno}"
    os.write(2, f"[vllm-spyre-tests] torch compiled {place}\n".encode())  # workers share the log


def _announce_kernel(earlier_listener: Any, **event: Any) -> None:
    """Write the line for a Triton kernel, unless Triton only loaded it from its cache."""
    if not event["cache_hit"]:
        os.write(2, f"[vllm-spyre-tests] Triton compiled {event['src'].name}\n".encode())
    if earlier_listener:
        earlier_listener(**event)
