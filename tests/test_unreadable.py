"""Where the kit cannot read vLLM's insides, the checks that need them cannot tell."""

import pytest

from faultbank.planting import Patch, planted
from tests.kit import HEADER, ONE_ENGINE

_WORKER = "class SpyreWorker("
_HIDE = {
    "scheduler": """
import sys
from vllm.v1.engine.core_client import InprocClient
def moved(self, name):
    if name == "engine_core" and "vllm_spyre_tests" in sys._getframe(1).f_globals["__name__"]:
        raise AttributeError(name)
    return object.__getattribute__(self, name)
InprocClient.__getattribute__ = moved
""",
    "field": """
import sys
from vllm.v1.request import Request
plain = Request.num_output_tokens.fget
def renamed(self):
    if "vllm_spyre_tests" in sys._getframe(1).f_globals["__name__"]:
        raise AttributeError("num_output_tokens")
    return plain(self)
Request.num_output_tokens = property(renamed)
""",
    "runner": """
import sys
from vllm.v1.executor.uniproc_executor import UniProcExecutor
def moved(self, name):
    if name == "driver_worker" and "vllm_spyre_tests" in sys._getframe(1).f_globals["__name__"]:
        raise AttributeError(name)
    return object.__getattribute__(self, name)
UniProcExecutor.__getattribute__ = moved
""",
    "metrics": """
import prometheus_client
prometheus_client.REGISTRY.collect = list
""",
}
_OWN = """
@pytest.mark.vllm_engine(engine_args={"disable_log_stats": False})
def test_steps(engine, prompts):
    engine.run([Request(prompts.of_length(5))])
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("hidden", "checks"),
    [
        ("scheduler", {"schedule", "blocks"}),
        ("field", {"schedule", "blocks"}),
        ("runner", {"blocks"}),
        ("metrics", {"accounting"}),
    ],
)
def test_a_check_without_its_observation_cannot_tell(run, plugin, hidden, checks):
    edit = (_WORKER, _HIDE[hidden] + _WORKER)
    with planted(Patch(id=hidden, file="v1/worker/spyre_worker.py", edits=[edit]), plugin):
        result = run("check", *ONE_ENGINE, run.write("test_own.py", HEADER + _OWN))
    (case,) = result.report["cases"]
    assert {check["name"] for check in case["checks"] if check["answer"] == "cannot tell"} == checks
    assert (result.code, case["inconclusive"]) == (5, True)
    assert f"inconclusive in 1 test(s): {case['reason']}" in result.output


def test_a_test_of_the_suite_that_reads_steps_raises_no_alarm_without_them(run, plugin):
    edit = (_WORKER, _HIDE["scheduler"] + _WORKER)
    with planted(Patch(id="hidden", file="v1/worker/spyre_worker.py", edits=[edit]), plugin):
        result = run("check", "--model", "tiny-llama", "--mode", "prefix", "-k", "goes_on_between")
    assert (result.code, result.report["summary"]["inconclusive"]) == (5, 1)


@pytest.mark.long
def test_one_unreadable_thing_among_passes_is_red_until_it_is_declared(run, plugin):
    edit = (_WORKER, _HIDE["metrics"] + _WORKER)
    selection = ("check", *ONE_ENGINE, "-k", "test_metrics_offline or test_one_request")
    with planted(Patch(id="metrics", file="v1/worker/spyre_worker.py", edits=[edit]), plugin):
        result = run(*selection)
        line = 'hardware.cpu.unreadable = ["metrics"]'
        assert (result.code, result.report["summary"]["passed"]) == (5, 1)
        assert line in result.output
        assert run("judge", result.folder, report=None).code == 5
        run.write("vllm-spyre-tests.toml", line)
        assert run("judge", result.folder, report=None).code == 0
        assert run(*selection).code == 0
