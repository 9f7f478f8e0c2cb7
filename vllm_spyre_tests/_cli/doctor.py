"""`doctor` shows what would run here, and what is wrong. It starts no engine and needs no network.

It shows versions, Spyre cards, the models that you have named or configured, and how many engines
and tests `check` would run. With `-v` it lists every backend, model and engine, and says where each
setting came from. The plan needs each model on disk, unless the configuration gives its `kind`, and
it counts no restart after a failure. To see the plan for a selection with `-m` or `-k`, run
`check --collect-only`.
"""

import argparse
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator

from vllm_spyre_tests._backends import cards, platform, plugins, registry
from vllm_spyre_tests._backends.base import Backend
from vllm_spyre_tests._backends.core import EngineSetup
from vllm_spyre_tests._backends.spyre import spyre_plugin
from vllm_spyre_tests._base import secrets
from vllm_spyre_tests._base.checkouts import imported_version, unmet_requirement
from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.files import cache_folder
from vllm_spyre_tests._base.log import escape_for_terminal
from vllm_spyre_tests._base.packages import installed_version, package_folder
from vllm_spyre_tests._base.terms import POOLING_KINDS
from vllm_spyre_tests._cli.check import forwarded
from vllm_spyre_tests._cli.common import settings_from
from vllm_spyre_tests._config.models import Model
from vllm_spyre_tests._config.settings import Settings
from vllm_spyre_tests._models import contents, hub, locate
from vllm_spyre_tests._plan.planning import shapes_of
from vllm_spyre_tests._processes import machine
from vllm_spyre_tests._processes.machine import memory_for
from vllm_spyre_tests._pytest.options import PLAN_PREFIX
from vllm_spyre_tests._session.blank_recordings import versions

_MAX_PLAN_LINES = 12


class _Detail(str):
    """A line that only `-v` shows."""


def run(arguments: argparse.Namespace) -> int:
    settings, problems = settings_from(arguments), list[str]()
    sections = {
        "Versions": _versions(settings),
        "Platform plugins": _plugins(problems),
        "Machine": _machine(settings),
        "Cards": _cards(),
        f"Backends (chosen by: {settings.backend_origin})": _backends(settings, problems),
    }
    for backend in {backend.hardware: backend for backend in settings.backends}.values():
        sections[f"Models on {backend.hardware}"] = _models(settings, backend, problems)
    sections["Plan of `check`"] = _plan(arguments)
    for title, lines in sections.items():
        shown = [line for line in lines if arguments.verbose or not isinstance(line, _Detail)]
        print(escape_for_terminal("\n  ".join([title, *shown])))
    print(escape_for_terminal("\n  ".join(["Problems", *(dict.fromkeys(problems) or ["none"])])))
    return int(bool(problems))


def _versions(settings: Settings) -> Iterator[str]:
    plugin = settings.backends[0].plugin
    yield ", ".join(f"{name} {version}" for name, version in versions(plugin).items())
    yield f"plugin: {package_folder(plugin) or 'not found'}"


def _plugins(problems: list[str]) -> Iterator[str]:
    if not (installed := plugins.installed()):
        yield "none is installed"
        return
    for name, entry_point in installed:
        libraries = (
            f"{library} {installed_version(library)}" for library in plugins.libraries_under(name)
        )
        yield "; ".join([f"{name} {imported_version(name)} ({entry_point.value})", *libraries])
        problems += filter(None, [unmet_requirement(name)])
    try:
        # The trials find the dtypes, modes and sizes that a platform takes. Spyre's are known.
        found = platform.active(tries=not spyre_plugin())
    except UsageError as error:
        problems.append(str(error))
    else:
        yield f"vLLM picks {found.name}"
        problems += plugins.not_loaded(found.unloaded_plugins)


def _machine(settings: Settings) -> Iterator[str]:
    yield f"{machine.cores()} cores, {machine.free_memory() / 1e9:.1f} GB free"
    yield f"configuration: {settings.file or 'none, so the defaults'}"
    yield f"cache: {cache_folder('answers').parent}"
    yield f"HF_TOKEN: {'set' if os.environ.get('HF_TOKEN') else 'not set'}"


def _cards() -> Iterator[str]:
    if reason := cards.why_none():
        yield reason
        return
    for card in cards.present():
        yield f"card {card.index}: {card.device}, held by {', '.join(cards.holders(card)) or 'nobody'}"
    for name in (
        "FLEX_COMPUTE",
        "FLEX_DEVICE",
        "TORCH_SENDNN_CACHE_ENABLE",
        "TORCH_SENDNN_CACHE_DIR",
    ):
        yield f"{name}={os.environ.get(name, '')}"


def _backends(settings: Settings, problems: list[str]) -> Iterator[str]:
    for backend in map(registry.load, registry.names()):
        chosen, reason = backend in settings.backends, backend.unavailable()
        state = f"{', '.join(backend.modes)}; computes in {', '.join(backend.dtypes)}"
        line = str if chosen or not reason else _Detail
        state = f"not available: {reason}" if reason else state
        yield line(f"{'*' if chosen else ' '} {backend.name}: {state}")
        if backend.description:
            yield line(f"    {backend.description}")
        if chosen and reason:
            problems.append(f"{backend.name} cannot run: {reason}")
        elif chosen and backend.hardware == "cpu":  # on CPU a notice is not a fault of set-up
            yield from (f"    {notice}" for notice in backend.notices())
        elif chosen:
            problems += backend.notices()


def _models(settings: Settings, backend: Backend, problems: list[str]) -> Iterator[str]:
    built_in = Counter[str]()
    for model in settings.models(backend):
        entry, state = model.entry, _model_state(settings, model, problems)
        own = {key for key, origin in model.origins.items() if not origin.startswith("default")}
        built_in.update([] if own else [state.rpartition(", ")[2]])
        title = f"{entry.name}: {entry.id}" if entry.name else entry.id
        yield (str if own else _Detail)(f"{title} ({model.origins['id'].strip()}): {state}")
        values = entry.model_dump(mode="json", exclude_unset=True)
        secrets.remember(values)
        for key in sorted(values.keys() - {"id", "name"}):
            line = secrets.hidden(f"    {key} = {values[key]}  ({model.origins[key].strip()})")
            yield line if key in own else _Detail(line)
        kind = entry.kind or "decoder"
        if kind in POOLING_KINDS and not installed_version("sentence-transformers"):
            problems.append(
                f"{entry.id} needs sentence-transformers: install vllm-spyre-tests[pooling]"
            )
        for mode in backend.modes_for(kind):
            # The shapes are the engine's sizes, such as `max_num_seqs` and `max_model_len`.
            setup = EngineSetup(
                mode=mode, shapes=shapes_of(backend, entry), dtype=backend.dtypes[0]
            )
            if problem := backend.shape_problem(setup):
                problems.append(f"the shapes of {entry.id}: {problem}")
    if built_in:
        states = ", ".join(f"{count} {state}" for state, count in built_in.items())
        yield f"{built_in.total()} default model(s): {states}"


def _plan(arguments: argparse.Namespace) -> Iterator[str]:
    """Yield the plan that `check --collect-only` prints, in a process that is kept offline."""
    check = [sys.executable, "-P", "-m", "vllm_spyre_tests", "check", "--collect-only", "-q"]
    result = subprocess.run(
        [*check, *forwarded(arguments, prefix="--")],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        errors="replace",
    )
    lines = [line for line in result.stdout.splitlines() if line.startswith(PLAN_PREFIX)]
    for line in (line.removeprefix(PLAN_PREFIX) for line in lines):
        is_detail = line.startswith((" ", "switches that")) or line.endswith(" test(s)")
        yield _Detail(line) if is_detail and len(lines) > _MAX_PLAN_LINES else line
    if len(lines) > _MAX_PLAN_LINES and not arguments.verbose:
        yield "-v lists each engine"
    if not lines:
        cause = result.stderr.strip().rpartition("\n")[2].removeprefix("ERROR: ")
        yield f"not known from what is on this machine: {cause}"


def _model_state(settings: Settings, model: Model, problems: list[str]) -> str:
    """Say whether the model is on disk and usable, and add what is wrong to `problems`."""
    entry = model.entry
    try:
        folder = locate.on_disk(entry.id, entry.revision, settings.model_dir)
        whole = folder and contents.is_whole(folder, weights=True)
        if folder and not whole and locate.is_generated(entry.id):
            return f"{contents.kind(folder)}, generated when it is needed"
        # A default run leaves out the models with these marks.
        needed_but_offline = hub.offline() and not {"slow", "full_model"} & set(entry.marks)
        if not folder:
            if locate.type_of(entry.id, settings.model_dir):
                return "generated when it is needed"
            if needed_but_offline:
                problems.append(f"{entry.id} is not cached, and HF_HUB_OFFLINE is set")
            return "not downloaded"
        if locate.can_be_downloaded(entry.id, folder):
            if not (whole or needed_but_offline):
                return "not downloaded in full"
            # A file is in doubt if it is neither cached nor known to be absent from the Hub.
            if "modules.json" in hub.in_doubt(entry.id, folder, entry.kind):
                if needed_but_offline:
                    raise UsageError(hub.pooling_doubt(entry.id, folder))
                return "perhaps not downloaded in full: it has no modules.json"
        if not locate.is_generated(entry.id):
            locate.refuse_unusable(entry.id, folder, weights=True)
        # The reference is Hugging Face's model, which the engine is compared with.
        if (need := memory_for(contents.float32_size(folder))) > machine.free_memory():
            problems.append(
                f"the reference for {entry.id} needs {need / 1e9:.0f} GB: use --record-only"
            )
        return f"{entry.kind or contents.kind(folder)}, on disk"
    except UsageError as error:
        problems.append(str(error))
        return "unusable"
