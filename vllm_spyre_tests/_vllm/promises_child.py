"""The process that passes each promise through vLLM's checks of a configuration, with no engine."""

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from vllm_spyre_tests._backends.base import Promise
from vllm_spyre_tests._records.findings import Finding, Inspection
from vllm_spyre_tests._vllm import vllm_api


def main(wire: Connection) -> None:
    """Each gets a fork, since a plugin keeps what it has read and sets variables as it goes."""
    promises: list[Promise] = wire.recv()
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models import registry

    # vLLM would import itself anew for each architecture, to spare this process a device.
    vars(registry)["_run_in_subprocess"] = lambda function: function()
    with contextlib.suppress(Exception):  # the plugins load once, and each fork tells of a fault
        EngineArgs(model=tempfile.gettempdir())
    gc.freeze()  # or each fork would copy the whole heap
    findings = []
    for promise in promises:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(
            target=_in_a_fork, args=[promise, theirs]
        )
        process.start()
        theirs.close()
        try:
            findings += ours.recv()
            for module in ours.recv():  # so that the next fork has them
                with contextlib.suppress(Exception):
                    importlib.import_module(module)
        except EOFError:
            findings.append(_refused(promise, "its process ended"))
        process.join()
    wire.send([Inspection(name="promises", count=len(promises), findings=tuple(findings))])
    wire.poll(None)


def _in_a_fork(promise: Promise, wire: Connection) -> None:
    before, plugin = set(sys.modules), vllm_api.plugin_package()
    wire.send(_findings(promise))
    wire.send([name for name in sys.modules if name not in before and not name.startswith(plugin)])


def _findings(promise: Promise) -> list[Finding]:
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    os.environ.update(promise.environment)
    with tempfile.TemporaryDirectory() as folder:
        for name, content in promise.files.items():
            Path(folder, name).write_text(json.dumps(content))
        try:
            arguments = EngineArgs(model=folder, **promise.engine_args)
            facts = vllm_api.facts(arguments.create_engine_config(UsageContext.LLM_CLASS))
        except Exception as error:
            traceback.print_exc()
            words = " ".join(f"{type(error).__name__}: {error}".replace(folder, "MODEL").split())
            return [_refused(promise, words[:400])]
    findings = []
    for size, expected in promise.sizes.items():
        if (got := getattr(facts, size)) != expected:
            text = f"{promise.name} gets {got} as its {size}"
            fields = {"words": promise.name, "got": got, "expected": expected}
            findings.append(Finding(code="promise.size", message=text, **fields))
    return findings


def _refused(promise: Promise, words: str) -> Finding:
    message = f"{promise.name} is listed as supported, and is refused: {words}"
    return Finding(code="promise.refused", message=message, words=f"{promise.name}: {words}")
