"""The process that passes each `Promise` through vLLM's configuration checks, with no engine.

A promise is a model that the vendor lists as supported, with engine sizes such as `max_model_len`.
The process sends back an `Inspection`, which has a `Finding` for each fault.
"""

import builtins
import inspect
import json
import os
import pkgutil
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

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
    """Yield a finding for a wrong refusal or acceptance, or for each size or variable that is wrong."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in promise.files.items():
            Path(folder, name).write_text(json.dumps(content))
        try:
            facts, variables = trials.in_a_fork(lambda: _configured(promise, Path(folder)))
        except trials.Refused as error:
            words = str(error).replace(folder, "MODEL")[:400]
            if error.refusal and promise.refused and promise.refused.lower() in str(error).lower():
                return
            wanted = f"refused for its {promise.refused}" if promise.refused else "supported"
            message = f"{promise.name} is listed as {wanted}, and is refused: {words}"
            yield Finding(code="promise.refused", message=message, words=f"{promise.name}: {words}")
            return
    if promise.refused:
        message = f"{promise.name} is past one of the plugin's limits, and is accepted"
        yield Finding(code="promise.accepted", message=message, words=promise.name)
    ran = {**facts.model_dump(), **variables}
    for name, expected in {**promise.sizes, **promise.sets}.items():
        if (got := ran.get(name)) != expected:
            text = f"{promise.name} gets {got} as its {name}, and should get {expected}"
            fields = {"words": promise.name, "got": got, "expected": expected}
            yield Finding(code="promise.size", message=text, **fields)


def _configured(promise: Promise, folder: Path) -> tuple[EngineFacts, dict[str, str]]:
    for name in promise.sets:  # The user's own value would win over the plugin's.
        os.environ.pop(name, None)
    os.environ.update(promise.environment)
    if promise.host:
        _pretend_to_be_on(folder, **promise.host)
    config = trials.configuration(folder, promise.engine_args)
    if promise.then:
        function = pkgutil.resolve_name(promise.then)
        function(*[config][: len(inspect.signature(function).parameters)])
    facts = vllm_api.facts(config).but(pool=config.cache_config.num_gpu_blocks_override)
    return facts, {name: os.environ[name] for name in promise.sets if name in os.environ}


def _pretend_to_be_on(
    folder: Path,
    processor: str,
    logical: int,
    physical: int | None = None,
    quota: str | None = None,
) -> None:
    """Change what this process, which is a fork for one trial, learns of its machine."""
    limit = folder / "cpu.max"
    if quota:
        limit.write_text(quota)
    cores, real_open = {True: logical, False: physical}, builtins.open

    def open_with_the_quota(file: Any, *arguments: Any, **options: Any) -> Any:
        return real_open(limit if file == "/sys/fs/cgroup/cpu.max" else file, *arguments, **options)

    mock.patch("platform.machine", return_value=processor).start()
    mock.patch("os.cpu_count", return_value=logical).start()
    mock.patch("psutil.cpu_count", lambda logical=True: cores[logical]).start()
    mock.patch("builtins.open", open_with_the_quota).start()
