"""An engine should compile nothing once it has started, since a compilation stalls its requests.

Each of an engine's processes logs every function that `torch.compile` compiles. A backend can also
read its own compiler's log. On every engine, a test fails if the model or a function of the plugin
was compiled while requests ran.

vLLM compiles a few small functions of its own on first use, such as the one that ranks logprobs.
That is alike on every engine, and some backends turn it off to save time. So those functions count
only on the one engine that has none of the kit's speed-ups. That engine starts with empty compile
caches, and then again with the caches that the first start left. Each kernel that Triton 3.4 or
later compiles counts there too, since a GPU's kernels do not go through `torch.compile`.
"""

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
