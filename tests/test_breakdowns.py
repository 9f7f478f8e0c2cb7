"""A crash, a hang or a failed start says where in the plugin it happened."""

import time
from types import SimpleNamespace

import pytest

from faultbank.planting import Patch, planted
from tests.kit import HEADER, ONE_ENGINE
from vllm_spyre_tests._processes import LAUNCHER, Child, Service
from vllm_spyre_tests._records import Crash
from vllm_spyre_tests._vllm import hangs, tracebacks

_RUNNER = "/src/vllm/checkout/vllm_spyre/v1/worker/runner.py"
_CORE = "/src/vllm_spyre/.venv/lib/python3.11/site-packages/vllm/v1/engine/core.py"
_TORCH = "/venv/lib/python3.11/site-packages/torch/_ops.py"
_CAUSE = "\nThe above exception was the direct cause of the following exception:\n"
_CONTEXT = "\nDuring handling of the above exception, another exception occurred:\n"


def raised(text, *files):
    frames = (f'  File "{file}", line {n}, in f{n}\n    code\n' for n, file in enumerate(files, 1))
    return f"Traceback (most recent call last):\n{''.join(frames)}{text}\n"


def logged(process, text, level="ERROR"):
    prefix = f"({process} pid=7) {level} 01-02 10:00:00 [file.py:9] "
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def interleaved(*texts):
    return "".join(map("".join, zip(*(text.splitlines(True) for text in texts), strict=True)))


_ECHO = raised("RuntimeError: Engine core initialization failed. See root cause above.", _CORE)
_FAULT = raised("AssertionError", _CORE, _RUNNER)
_LOGS = {
    "echoed": logged("EngineCore", _FAULT) + _ECHO,
    "then the resource tracker": _FAULT
    + raised("KeyError: '/psm_1'", "/lib/multiprocessing/resource_tracker.py")
    + "resource_tracker.py:254: UserWarning: resource_tracker: There appear to be 1 leaked\n",
    "wrapped": _FAULT + _CAUSE + raised("ValueError: the model did not load", _CORE),
    "after a handled one": raised("ImportError: x", _TORCH) + _CONTEXT + _FAULT,
    "after a warning": logged("Worker", raised("ImportError: x", _TORCH), "WARNING") + _FAULT,
    "after a refused request": logged("APIServer", raised("ValueError: no", _CORE)) + _FAULT,
    "a missing answer": logged("Worker", _FAULT) + raised("KeyError: 'kit0'", _CORE),
    "beside a lost peer": interleaved(
        logged("Worker_TP0", raised("RuntimeError: Connection closed by peer", _CORE, _TORCH)),
        logged("Worker_TP1", _FAULT),
    ),
}


@pytest.mark.parametrize("log", _LOGS.values(), ids=_LOGS)
def test_the_first_real_exception_is_shown_with_its_line(log):
    first, place = tracebacks.crash_of("start", "it exited", log).finding.message.splitlines()
    assert "AssertionError" in first
    assert not any(words in first for words in ("root cause", "psm", "leaked", "ImportError"))
    assert place == "  at vllm_spyre/v1/worker/runner.py:2, in f2"


def test_an_exception_in_a_library_also_shows_the_plugins_call():
    table = "".join(f"Backend{n}: registered at aten.cpp:{n} [kernel]\n" for n in range(900))
    log = raised(f"torch._dynamo.exc.Unsupported: no kernel\n{table}", _CORE, _RUNNER, _TORCH)
    assert tracebacks.crash_of("crash", "it died", log + _ECHO).finding.message.splitlines() == [
        "it died: torch._dynamo.exc.Unsupported: no kernel",
        "  at torch/_ops.py:3, in f3",
        "  called from vllm_spyre/v1/worker/runner.py:2, in f2",
    ]
    shown = tracebacks.excerpt(log, of_a_crash=True)
    assert shown[0].startswith("Traceback")
    assert sum("registered at" in line for line in shown) == 3


def test_a_workers_exception_is_in_the_words_that_known_failures_match():
    crash = Crash(kind="crash", cause="KeyError('kit0')", words="KeyError('kit0')")
    crash = tracebacks.with_its_origin(crash, _LOGS["a missing answer"])
    assert crash.words == "KeyError('kit0'); first AssertionError in f2"


def test_a_worker_that_was_killed_is_named_by_what_vllm_logged():
    log = logged("EngineCore", "Worker proc VllmWorker-0 died unexpectedly") + _ECHO
    assert tracebacks.crash_of("start", "it exited", log).cause.endswith("0 died unexpectedly")


_STEP = "output = self.model_runner.execute_model(scheduler_output)"
_BREAK = """import ctypes, time
        seeds = {new.sampling_params.seed for new in scheduler_output.scheduled_new_reqs}
        if 1 in seeds:
            raise StopIteration
        if 2 in seeds:
            ctypes.string_at(0)
        if 3 in seeds:
            time.sleep(600)
        while 4 in seeds:
            seeds.add(5)
        """
_TESTS = """
from vllm_spyre_tests._vllm import hangs

@pytest.mark.parametrize("seed", SEEDS)
def test_it(engine, prompts, seed, monkeypatch):
    monkeypatch.setattr(hangs, "_LEAST_SECONDS", 1)
    monkeypatch.setattr(hangs, "_TIMES_THE_START", 0)
    engine.run([Request(prompts.of_length(5), temperature=1, seed=seed)])
"""
_LINES = {1: ["raise StopIteration"], 2: ["string_at(0)"], 3: ["time.sleep(600)"]}
_LINES[4] = ["while 4 in seeds", "seeds.add(5)"]


@pytest.mark.long
@pytest.mark.parametrize(("marks", "seeds"), [("[]", [1, 2, 3, 4]), ("pytest.mark.server", [3])])
def test_a_real_engine_shows_its_line_and_is_not_waited_for(run, plugin, marks, seeds):
    patch = Patch(id="breaks", file="v1/worker/spyre_worker.py", edits=[(_STEP, _BREAK + _STEP)])
    tests = run.write("test_it.py", f"{HEADER}pytestmark = {marks}\nSEEDS = {seeds}\n{_TESTS}")
    with planted(patch, plugin):
        result = run("check", *ONE_ENGINE, tests, "-m", "not multi")
    for seed in seeds:
        case = result.case(f"-{seed}]")
        first = case["message"].splitlines()[:3]
        (place,) = (line for line in first[1:] if "vllm_spyre/v1/worker/spyre_worker.py:" in line)
        assert any(code in place for code in _LINES[seed])
        assert case["findings"] == ["crash" if seed < 3 else "hang"]
        assert case["diagnosis"]["area"] == "model runner"
        assert "180 s" not in first[0]
    assert "Captured log" not in result.output


def test_an_engine_that_schedules_nothing_shows_where_its_scheduler_returns(run, plugin):
    head = '    def schedule(self) -> "SchedulerOutput":\n'
    starve = """        if any(request.sampling_params.seed for request in self.waiting):
            return __import__("vllm").v1.core.sched.output.SchedulerOutput.make_empty()
"""
    source = (plugin / "v1/core/scheduler.py").read_text()
    edits = [(source, source.replace(head, head + starve))]
    tests = run.write("test_it.py", f"{HEADER}SEEDS = [1]\n{_TESTS}")
    with planted(Patch(id="starves", file="v1/core/scheduler.py", edits=edits), plugin):
        case = run("check", *ONE_ENGINE, tests).case("test_it")
    assert (case["codes"], case["diagnosis"]["area"]) == (["hang.stalled"], "scheduler")
    assert "vllm_spyre/v1/core/scheduler.py:" in (place := case["message"].splitlines()[1])
    assert "in schedule: return __import__" in place


_WORK = {
    "asleep": "time.sleep(600)",
    "in a library": "import library",
    "compiling": "subprocess.run(['sh', '-c', 'while :; do :; done'])",
    "without a core": "os.kill(os.getpid(), signal.SIGSTOP)",
}


@pytest.mark.long
@pytest.mark.parametrize("work", _WORK)
def test_only_an_engine_that_does_no_work_is_given_up_early(tmp_path, monkeypatch, work):
    (tmp_path / "library.py").write_text("while True: pass")
    (tmp_path / "runtime.py").write_text(
        f"import os, signal, subprocess, time\ndef main(wire):\n    wire.send(1)\n    {_WORK[work]}"
    )
    monkeypatch.setattr(hangs, "_LEAST_SECONDS", 0.3)
    settings = SimpleNamespace(timeouts=SimpleNamespace(step=None))
    spec = SimpleNamespace(
        backend=SimpleNamespace(hardware="cpu"), uses_ray=False, settings=settings
    )
    launcher = Service(LAUNCHER, [], {"PYTHONPATH": str(tmp_path)})
    try:
        child = Child(launcher.folder, "runtime:main", {}, grace=0)
        child.receive(60)
        watchdog, since = hangs.Watchdog(spec, child), time.monotonic() - 5
        answers = []
        with pytest.raises(TimeoutError):
            child.receive(
                60 if work == "asleep" else 1.5,
                lambda: answers.append(watchdog.is_stuck(since)) or answers[-1],
            )
        child.close()
    finally:
        launcher.close()
    assert any(answers) == (work == "asleep")
