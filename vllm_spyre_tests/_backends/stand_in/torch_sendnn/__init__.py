"""A stand-in for the Spyre card's compiler. Only engines of the backend `rehearsal` import it.

It runs each graph on CPU with the card's rounding, and logs the graphs that it is handed.
"""

import contextlib
import itertools
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import distributed
from torch._dynamo import guard_failures, register_backend

from .rounding import round_each_operation

_MAX_REASON_LENGTH = 200
_READ_AT_IMPORT = {
    "vllm_chunk_length": "VLLM_DT_CHUNK_LEN",
    "vllm_max_context_length": "VLLM_DT_MAX_CONTEXT_LEN",
    "vllm_max_batch_size": "VLLM_DT_MAX_BATCH_SIZE",
    "vllm_max_batch_tkv_limit": "VLLM_DT_MAX_BATCH_TKV_LIMIT",
}
_graph_numbers = itertools.count(1)


class warmup_mode(contextlib.AbstractContextManager[None]):
    """The plugin warms up inside this context, and no graph should be compiled outside it.

    It is a class because the plugin patches `__exit__`.
    """

    active = False

    def __enter__(self) -> None:
        warmup_mode.active = True

    def __exit__(self, *_: object) -> None:
        warmup_mode.active = False


def _compile(graph: Any, example_inputs: object, **options: object) -> Callable[..., Any]:
    _require_the_rank()
    number, guards = next(_graph_numbers), _broken_guards()
    if warmup_mode.active:
        line = f"graph {number} was compiled in warm-up"
    else:
        line = f"graph {number} was compiled after warm-up: {guards}"
    os.write(2, f"[rehearsal] {line}\n".encode())  # in one piece, since workers share the log
    return round_each_operation(graph)


def _require_the_rank() -> None:
    """The card's runtime learns from variables which of the workers it serves."""
    if distributed.is_initialized() and (size := distributed.get_world_size()) > 1:
        for name, value in (("RANK", distributed.get_rank()), ("WORLD_SIZE", size)):
            if (got := os.environ.get(name)) != str(value):
                raise RuntimeError(f"the card's runtime needs {name}={value}, and it is {got}")


def _broken_guards() -> str:
    """Say why each earlier graph did not fit the call that is being compiled."""
    reasons = [reason for listed in guard_failures.values() for reason in listed]
    guard_failures.clear()
    short = [
        " ".join(str(reason).partition("  #")[0].split())[:_MAX_REASON_LENGTH] for reason in reasons
    ]
    return "; ".join(short) or "warm-up never ran this code"


def _backends() -> SimpleNamespace:
    """Mimic where the real module keeps the sizes that it read at import. The plugin reads them."""
    sizes = {key: os.environ.get(variable) for key, variable in _READ_AT_IMPORT.items()}
    state = SimpleNamespace(spyre_graph_cache=SimpleNamespace(deeptools_config={"config": sizes}))
    return SimpleNamespace(sendnn_backend=SimpleNamespace(__state=state))


backends = _backends()
register_backend(_compile, name="sendnn")
