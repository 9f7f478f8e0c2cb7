"""The process that passes each `Promise` through vLLM's configuration checks, with no engine.

A promise is a model that the vendor lists as supported, with engine sizes such as `max_model_len`.
The process sends back an `Inspection`, which has a `Finding` for each fault.
"""

import json
import os
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from vllm_spyre_tests._backends.base import Promise
from vllm_spyre_tests._records.findings import Finding, Inspection
from vllm_spyre_tests._records.transcripts import EngineFacts
from vllm_spyre_tests._vllm import trials, vllm_api


def main(connection: Connection) -> None:
    promises: list[Promise] = connection.recv()
    trials.prepare()
    findings = tuple(finding for promise in promises for finding in _findings(promise))
    connection.send([Inspection(name="promises", count=len(promises), findings=findings)])
    connection.poll(None)  # stay alive until the parent closes the pipe


def _findings(promise: Promise) -> Iterator[Finding]:
    """Yield a finding if the promise is refused, or one for each size that differs from it."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in promise.files.items():
            Path(folder, name).write_text(json.dumps(content))
        try:
            facts = trials.in_a_fork(lambda: _facts(promise, Path(folder)))
        except trials.Refused as refusal:
            words = str(refusal).replace(folder, "MODEL")[:400]
            message = f"{promise.name} is listed as supported, and is refused: {words}"
            yield Finding(code="promise.refused", message=message, words=f"{promise.name}: {words}")
            return
    for size, expected in promise.sizes.items():
        if (got := getattr(facts, size)) != expected:
            text = f"{promise.name} gets {got} as its {size}"
            fields = {"words": promise.name, "got": got, "expected": expected}
            yield Finding(code="promise.size", message=text, **fields)


def _facts(promise: Promise, folder: Path) -> EngineFacts:
    os.environ.update(promise.environment)
    return vllm_api.facts(trials.configuration(folder, promise.engine_args))
