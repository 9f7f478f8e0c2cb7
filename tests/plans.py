"""Collect the suite in a process of its own, and return what the plan decided. No engine starts."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.kit import ROOT
from vllm_spyre_tests._backends import by_plugin, cards, core, native, platform, spyre
from vllm_spyre_tests._plan import planning, selection
from vllm_spyre_tests._pytest import SUITE, planned
from vllm_spyre_tests._vllm import engine_arguments


def collected(folder, *options, on=None, plugin=None, ray=False, **env):
    """`on` is a `Platform` for `native` to find, and `plugin` a Spyre plugin to take as installed."""
    given = {"platform": on and on.model_dump_json(), "plugin": plugin, "ray": ray}
    command = [sys.executable, "-m", __name__, json.dumps(given), *options]
    variables = os.environ | {"PYTHONPATH": str(ROOT)} | env
    subprocess.run(command, cwd=folder, env=variables, check=True)
    return SimpleNamespace(**json.loads((folder / "plan.json").read_text()))


def four_cards(folder):
    """Return the variables under which plain files in this folder play four cards."""
    (folder / "dev/vfio").mkdir(parents=True)
    for group in "1234":
        (folder / "dev/vfio" / group).touch()
    return {cards.ROOT_VARIABLE: str(folder), "AIU_WORLD_SIZE": "4"}


class _Dump:
    def __init__(self):
        self.rules = set()

    def pytest_collection_finish(self, session):
        pairs = planned(session.items)
        runs = {i: s for i, (test, s) in pairs.items() if not selection.why_skip(test, s)}
        (run,) = (p for p in session.config.pluginmanager.get_plugins() if hasattr(p, "triager"))
        plan = {
            "tests": [item.nodeid.partition("::")[2] for item in pairs],
            "engines": sorted({spec.id for spec in runs.values() if spec.starts}),
            "arrays": [array.model_dump(mode="json") for array in run.session.combinations],
            "starts": {
                spec.id: _start_of(spec)
                for item, spec in runs.items()
                if os.environ.get("WITH_STARTS") and item.get_closest_marker("combinations")
            },
            "rules": sorted(self.rules),
        }
        with open("plan.json", "w") as file:  # noqa: PTH123
            json.dump(plan, file)


def _start_of(spec):
    return {"arguments": engine_arguments(spec), "env": spec.environment, "server": spec.server}


def _main(given, *options):
    given, dump, first = json.loads(given), _Dump(), selection._first
    if given["platform"]:
        native.spyre_plugin = lambda: None
        platform.active = lambda: platform.Platform.model_validate_json(given["platform"])
        options += ("--vllm-backend=native",)
    if given["plugin"] == "spyre-inference":
        by_plugin.installed_version = lambda name: "0.1.dev0"
        core.Core.unavailable = lambda self: None
        spyre.spyre_plugin = lambda: None
    elif given["plugin"]:
        spyre.spyre_plugin = lambda: given["plugin"]
        spyre.Backend.unavailable = lambda self: None
    if given["ray"]:
        planning.installed_version = selection.installed_version = lambda name: "1"

    def noting(rules, test, spec):
        dump.rules.add((rule := first(rules, test, spec)).reason)
        return rule

    selection._first = noting
    settings = [
        "-c",
        SUITE / "pytest.ini",
        "-p",
        "vllm_spyre_tests.plugin",
        "-p",
        "no:cacheprovider",
    ]
    return pytest.main([*map(str, settings), "--co", "-qqq", *options, str(SUITE)], [dump])


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
