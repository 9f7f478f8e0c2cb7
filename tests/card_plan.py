"""Passes each engine of a card's default plan through vLLM's checks and the plugin's, with no weights.

It runs in a process of its own, with the variables that `test_card_plan.py` sets. It writes what
each engine would be, or why it is refused, to `engines.json`.
"""

import json
import os
import sys
from pathlib import Path

import pytest

from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._models import miniature
from vllm_spyre_tests._pytest import SUITE, planned
from vllm_spyre_tests._vllm import server, trials, vllm_api


class Collect:
    def pytest_collection_finish(self, session):
        tests = planned(session.items).values()
        self.specs = {s.id: s for test, s in tests if s.starts and test.needs <= s.capabilities}


def facts(spec):
    os.environ.update(spec.environment)
    folder = Path(os.environ["VLLM_SPYRE_TEST_MODEL_DIR"], miniature.original_of(spec.model.id))
    arguments = {**spec.engine_args, "tensor_parallel_size": spec.setup.tensor_parallel}
    if not spec.server:
        return vllm_api.facts(trials.configuration(folder, arguments)).compact()
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    given = parser.parse_args(list(server.command_line_flags({"model": str(folder), **arguments})))
    config = AsyncEngineArgs.from_cli_args(given).create_engine_config(
        UsageContext.OPENAI_API_SERVER
    )
    return vllm_api.facts(config).compact()


if __name__ == "__main__":
    collect = Collect()
    options = [
        "-c",
        SUITE / "pytest.ini",
        "-p",
        "vllm_spyre_tests.plugin",
        "-p",
        "no:cacheprovider",
    ]
    if code := pytest.main([*map(str, options), "--co", "-m", "spyre", str(SUITE)], [collect]):
        sys.exit(code)
    os.environ.update(registry.load("sendnn").import_environment())
    trials.prepare()
    found = {}
    for name, spec in collect.specs.items():
        try:
            found[name] = trials.in_a_fork(lambda: facts(spec))  # noqa: B023
        except trials.Refused as refusal:
            found[name] = str(refusal)
    Path("engines.json").write_text(json.dumps(found))
