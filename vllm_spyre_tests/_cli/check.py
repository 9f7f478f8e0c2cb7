"""`check` runs the suite, as a thin wrapper around pytest.

With no options it runs the backend `eager` (the Spyre plugin on CPU), plus `sendnn` where there is
a Spyre card. Without a Spyre plugin it runs `native`, the platform that vLLM picks. It runs every
mode of batching that the backend has, and every test but those marked `slow` or `full_model`.

`--model`, `--backend`, `--mode` and `--dtype` repeat, or take comma-separated lists. Under plain
pytest every option but `--cov` and `--watch` has the prefix `--vllm-`, as in `pytest --pyargs
vllm_spyre_tests.suite --vllm-model tiny-llama`.

On CPU, up to four engines run side by side if cores and memory allow. `-n0` turns that off, and
`PYTEST_XDIST_AUTO_NUM_WORKERS` sets another maximum. With xdist's `-n` or `--tx`, the tests of one
engine stay on one worker, and the report is merged. Remote workers need the kit, the plugin and the
same configuration. `--forked` gives each test an engine of its own.

Engines inherit the environment, so `PYTHONPATH=~/my-plugin` tests a working copy. The summary
prints the path that was imported. Ctrl-C and SIGTERM end the workers too, without waiting for their
tests. Even after SIGKILL, the stored record of each finished test is whole.
"""

import argparse
import contextlib
import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.files import cache_folder
from vllm_spyre_tests._cli.common import settings_from
from vllm_spyre_tests._config.files import path_from
from vllm_spyre_tests._config.prompt_files import copy_if_pipe
from vllm_spyre_tests._config.settings import Settings
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._models import contents, locate
from vllm_spyre_tests._plan.planning import plan
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._processes import machine
from vllm_spyre_tests._processes.machine import memory_for
from vllm_spyre_tests._pytest.options import OPTIONS, SUITE
from vllm_spyre_tests._report.folder import make_room
from vllm_spyre_tests._session.services import Services
from vllm_spyre_tests._session.session import Session

_MAX_WORKERS = 4
_RUNS_NO_TESTS = re.compile(r"--(co|collect-only|markers|fixtures|version)$")
"""With one of these options pytest prints something, and runs no test."""
_CHOOSES_PROCESSES = re.compile(
    r"-n|-[qvxl]*s[qvxl]*$|-d$|--(numprocesses|tx|dist|forked|pdb|trace|capture)|.*no:xdist"
)
"""These options of pytest choose the processes or affect the terminal, so `check` adds no `-n`."""


def run(arguments: argparse.Namespace) -> int:
    if arguments.resume and arguments.watch:
        raise UsageError("--resume needs the plugin as it was, so it cannot go with --watch")
    if arguments.cov and arguments.watch:
        raise UsageError("--cov reports when the run ends, so it cannot go with --watch")
    if arguments.prompts:
        arguments.prompts = copy_if_pipe(arguments.prompts, Path.cwd())
    settings = settings_from(arguments)
    # `rest` has the arguments that are passed on to pytest.
    given = [*arguments.rest, *os.environ.get("PYTEST_ADDOPTS", "").split()]
    runs_no_tests = arguments.explain is not None or any(map(_RUNS_NO_TESTS.match, given))
    if arguments.report and not (runs_no_tests or arguments.resume):
        make_room(path_from(arguments.report, Path.cwd()), settings.scenarios)
    # A spec describes one engine that the run will start.
    specs = [spec for spec in plan(settings, FEATURES) if not spec.skip_reason]
    if runs_no_tests:
        return run_pytest(forwarded(arguments), Services())
    user_chose_processes = any(map(_CHOOSES_PROCESSES.match, given))
    workers = 1 if user_chose_processes or arguments.watch else _worker_count(settings, specs)
    pytest_arguments = [
        *(["-n", str(workers)] if workers > 1 else []),
        *forwarded(arguments),
    ]
    with contextlib.ExitStack() as stack:
        if arguments.cov:
            from vllm_spyre_tests._cli.line_coverage import measured

            stack.enter_context(measured({s.backend.plugin for s in specs if s.starts}))
        services = stack.enter_context(contextlib.closing(Services(workers)))
        if arguments.watch:
            from vllm_spyre_tests._cli.watch import watch

            return watch(
                Session(settings, services), lambda: run_pytest(pytest_arguments, services)
            )
        if not (user_chose_processes or settings.base_url):
            # The launcher, the process that starts engines, imports vLLM while pytest starts.
            for backend in {spec.backend: None for spec in specs}:
                services.launcher(backend)
        return run_pytest(pytest_arguments, services)


def run_pytest(arguments: Sequence[str], services: Services, plugins: Sequence[object] = ()) -> int:
    """Run pytest with the suite's settings, whatever project the working directory belongs to."""
    import pytest

    own_tests = any(argument.partition("::")[0].endswith(".py") for argument in arguments)
    root = Path.cwd() if own_tests else SUITE
    cache = cache_folder("pytest") / hashlib.sha256(bytes(Path.cwd())).hexdigest()[:12]
    suite_settings = [
        "-c",
        str(SUITE / "pytest.ini"),
        f"--rootdir={root}",
        f"--override-ini=cache_dir={cache}",
    ]
    plugin = ["-p", "vllm_spyre_tests.plugin", f"--vllm-front={json.dumps(services.addresses)}"]
    return pytest.main([*suite_settings, *plugin, *arguments], list(plugins))


def forwarded(arguments: argparse.Namespace, prefix: str = "--vllm-") -> list[str]:
    """Turn the parsed options back into a command line."""
    words = []
    for name in OPTIONS:
        value = getattr(arguments, name.replace("-", "_"), None)
        for item in value if isinstance(value, list) else filter(None, [value]):
            words.append(f"{prefix}{name}" if item is True else f"{prefix}{name}={item}")
    return [*words, *arguments.rest]


def _worker_count(settings: Settings, specs: list[EngineSpec]) -> int:
    """Choose the number of xdist workers.

    On CPU, one-thread engines side by side beat one engine with every core, if memory allows.
    """
    if settings.base_url or any(spec.backend.hardware != "cpu" for spec in specs):
        return 1
    sizes = [0]
    for model in {spec.model.id: spec.model for spec in specs}.values():
        folder = locate.on_disk(model.id, model.revision, settings.model_dir)
        if folder and contents.is_whole(folder, weights=True):
            sizes.append(contents.float32_size(folder))
        elif model.kind is None and model.id not in locate.BUILT_IN:
            return 1  # Its size is unknown, and it is not one of the small default models.
    bytes_per_worker = memory_for(max(sizes)) + 2**30
    fit_in_memory = machine.free_memory() // bytes_per_worker - 1  # one share is left spare
    # Only the engines of the smallest tensor-parallel size get all the tests.
    engines = sum(spec.is_least_parallel and not spec.server for spec in specs)
    asked = os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS", "")
    max_workers = int(asked) if asked.isdecimal() else min(machine.cores(), _MAX_WORKERS)
    return max(1, min(max_workers, engines, fit_in_memory))
