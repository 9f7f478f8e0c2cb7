"""Prints, breakpoints and post-mortems inside the real plugin, under a real terminal."""

import ast
import time

import pytest

from faultbank.planting import Patch, planted
from tests.kit import ONE_ENGINE, Terminal, wait_for
from vllm_spyre_tests._pytest import SUITE

_STEP = "output = self.model_runner.execute_model(scheduler_output)"
_ONE_TEST = ("check", *ONE_ENGINE, "-k", "test_one_request")
_THROUGH_A_SERVER = ("check", *ONE_ENGINE, "-k", "streamed_equals")


def in_each_prefill(plugin, statement):
    """Of a test's own requests, and not of the warm-up. `marker` is a local of that frame."""
    ours = "any('warmup' not in r.req_id for r in scheduler_output.scheduled_new_reqs)"
    code = f"marker = 6 * 7\n        if {ours}: {statement}\n        {_STEP}"
    return planted(Patch(id="x", file="v1/worker/spyre_worker.py", edits=[(_STEP, code)]), plugin)


def once(statement):
    return f"self.__dict__.get('met') or (setattr(self, 'met', 1), {statement})"


@pytest.mark.long
@pytest.mark.parametrize(
    "arguments",
    [(*_ONE_TEST, "-s"), (*_ONE_TEST, "-n1"), (*_THROUGH_A_SERVER, "-n0")],
    ids=["-s", "xdist", "server"],
)
def test_a_breakpoint_gives_a_prompt_and_no_time_runs_out(run, plugin, arguments):
    run.write("vllm-spyre-tests.toml", "timeouts.step = 5")
    with in_each_prefill(plugin, once("breakpoint()") + "\n        marker += 0"):
        terminal = Terminal(run, *arguments)
        terminal.answer(1, "p marker * 1000")
        time.sleep(6)
        terminal.answer(2, "next")
        terminal.answer(3, "continue")
        assert terminal.finish() == 0
    assert "42000" in terminal.screen


def test_quit_ends_the_run(run, plugin):
    with in_each_prefill(plugin, "breakpoint()"):
        terminal = Terminal(run, "check", *ONE_ENGINE, "-k", "test_batches", "-s")
        terminal.answer(1, "quit")
        assert terminal.finish() == 2
    assert terminal.screen.count("(Pdb) ") == 1


@pytest.mark.long
@pytest.mark.parametrize("arguments", [_ONE_TEST, _THROUGH_A_SERVER], ids=["offline", "server"])
def test_pdb_stops_in_the_frame_that_raised(run, plugin, arguments):
    with in_each_prefill(plugin, "marker / 0"):
        terminal = Terminal(run, *arguments, "--pdb")
        terminal.answer(1, "p marker * 1000")
        terminal.answer(2, "continue")
        assert terminal.finish() == 1
    assert "spyre_worker.py" in terminal.screen.partition("(Pdb) ")[0].splitlines()[-2]
    assert "42000" in terminal.screen


def test_a_breakpoint_without_a_terminal_is_named(run, plugin):
    with in_each_prefill(plugin, "breakpoint()"):
        result = run(*_ONE_TEST)
    assert result.code == 1
    assert "spyre_worker.py:" in result.case("one_request")["message"].partition("breakpoint at")[2]


def test_prints_are_live_with_s(run, plugin):
    wait = "__import__('subprocess').run(['sh', '-c', 'until [ -e go ]; do sleep 0.1; done'], cwd={!r})"
    with in_each_prefill(plugin, f"print('SAID', marker); {wait.format(str(run.folder))}"):
        process = run.start(*_ONE_TEST, "-s")
        wait_for(lambda: "SAID 42" in run.output())
        run.write("go", "")
        assert process.wait(300) == 0


def test_the_report_keeps_the_whole_log_with_each_tests_part_marked(run, plugin):
    with in_each_prefill(plugin, "print('SAID', marker)"):
        result = run("check", *ONE_ENGINE, "-k", "one_request or no_logprobs")
    assert "SAID" not in result.output
    (log,) = result.folder.glob("engine-logs/eager-continuous-tiny-llama.*.log")
    start, first, second = log.read_text().split("\n===== test_batches.py::")
    assert ("INFO" in start, "SAID" in start) == (True, False)
    assert (first.startswith("test_one_request"), "SAID 42" in first) == (True, True)
    assert (second.startswith("test_no_logprobs"), "SAID 42" in second) == (True, True)


def test_each_assertion_of_the_suite_says_what_was_expected():
    for path in SUITE.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Assert):
                said = ast.unparse(node.msg) if node.msg else ""
                assert "should" in said, f"{path.name}:{node.lineno}"
