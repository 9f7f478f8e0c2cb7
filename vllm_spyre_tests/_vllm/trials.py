"""A trial passes a configuration through vLLM's and the platform's checks, with no engine."""

import contextlib
import gc
import importlib
import multiprocessing
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from vllm_spyre_tests._vllm import vllm_api
from vllm_spyre_tests._vllm.refusals import Refusal, refusal_of

T = TypeVar("T")


class Refused(Exception):
    """A trial raised, or its process ended. The message quotes the error."""

    refusal: Refusal | None = None
    """This says what was raised on purpose, and where. It is None for a crash."""


class Crashed(Refused):
    """The trial failed, and not by a deliberate `raise` or `assert`."""


def prepare() -> None:
    """Load what all the trials share."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models import registry

    # vLLM would inspect each architecture in a new process, so as not to open a device in this one.
    vars(registry)["_run_in_subprocess"] = lambda function: function()
    with contextlib.suppress(Exception):  # load the plugins once; each fork reports any error
        EngineArgs(model=tempfile.gettempdir())
    gc.freeze()  # or each fork would copy the whole heap


def configuration(model: Path, engine_args: Mapping[str, Any]) -> Any:
    """Return the `VllmConfig` that `vllm.LLM` would start with."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    if isinstance(connector := engine_args.get("kv_transfer_config"), dict):
        from vllm.config import KVTransferConfig

        engine_args = {**engine_args, "kv_transfer_config": KVTransferConfig(**connector)}
    return EngineArgs(model=str(model), **engine_args).create_engine_config(UsageContext.LLM_CLASS)


def in_a_fork(trial: Callable[[], T]) -> T:
    """Run a trial in a fork and return its result, or raise `Refused`.

    The fork is needed because a plugin caches its settings, sets environment variables, and may
    open its device.
    """
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_run, args=[trial, theirs])
    process.start()
    theirs.close()
    answer: tuple[T | Refused, list[str]] = Crashed("its process ended"), []
    with contextlib.suppress(EOFError):
        answer = ours.recv()
    result, modules = answer
    process.join()
    for module in modules:  # the trial imported these, and the next fork need not
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    if isinstance(result, Refused):
        raise result
    return result


def _run(trial: Callable[[], object], connection: Connection) -> None:
    before, plugin = set(sys.modules), vllm_api.plugin_package()
    try:
        result = trial()
    except Exception as error:
        traceback.print_exc()
        refusal, words = refusal_of(error), " ".join(f"{type(error).__name__}: {error}".split())
        result = Refused(words) if refusal else Crashed(words)
        result.refusal = refusal
    new = (name for name in sys.modules if name not in before)
    # The parent will import these. It must not import the plugin's modules, which keep state.
    connection.send(
        (result, [name for name in new if plugin == "vllm" or not name.startswith(plugin)])
    )
