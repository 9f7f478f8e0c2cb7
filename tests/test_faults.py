"""Real engines die and hang, and pytest is killed. Nothing is lost, and nothing is left."""

import json
import os
import signal

import psutil
import pytest

from tests.kit import HEADER, ONE_ENGINE, wait_for
from vllm_spyre_tests._processes import LAUNCHER, Child, Service

_SIGNALLING = """
import os, signal

def ask(engine, prompts):
    assert_matches_reference(engine.run([Request(prompts.of_length(5))]))

@pytest.mark.parametrize("name", ["SIGKILL", "SIGSEGV", "SIGSTOP"])
def test_struck(engine, prompts, name):
    ask(engine, prompts)
    os.kill(engine._recorder._engines.running.child.pid, getattr(signal, name))
    ask(engine, prompts)

def test_next(engine, prompts):
    ask(engine, prompts)
"""


@pytest.mark.long
def test_a_crash_or_a_hang_fails_its_own_test_and_the_run_goes_on(warm):
    warm.write("vllm-spyre-tests.toml", "timeouts.step = 8")
    result = warm("check", *ONE_ENGINE, warm.write("test_it.py", HEADER + _SIGNALLING))
    assert [*result.outcomes.values()] == ["failed", "failed", "failed", "passed"]
    assert "memory ran out" in result.case("SIGKILL")["message"]
    assert "killed by SIGSEGV" in result.case("SIGSEGV")["message"]
    assert result.case("SIGSTOP")["findings"] == ["hang"]


_WAITING = """
import pathlib, time

def test_done(engine, prompts):
    engine.run([Request(prompts.of_length(5))])

def test_waits(engine, prompts):
    pathlib.Path("waiting").touch()
    while True:
        engine._recorder._engines.run(engine._recorder.spec, [Request(prompts.of_length(5), max_tokens=200)])
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "marks", "extra"),
    [
        ("SIGINT", "[]", []),
        ("SIGTERM", "pytest.mark.server", []),
        ("SIGKILL", "pytest.mark.multi", ["-n", "2", "-k", "not ray"]),
    ],
)
def test_nothing_outlives_a_killed_run(kit, name, marks, extra):
    test = kit.write("test_it.py", f"{HEADER}pytestmark = {marks}\n{_WAITING}")
    process = kit.start("check", *ONE_ENGINE, test, "--report", "report", *extra)
    wait_for(
        lambda: (
            (kit.folder / "waiting").exists() and list(kit.folder.glob("report/transcripts/*.json"))
        )
    )
    ours = {
        *kit.processes(),
        *(child for p in kit.processes() for child in p.children(recursive=True)),
    }
    assert len(ours) >= 4
    for connection in (c for p in ours for c in p.net_connections("inet")):
        assert connection.laddr.ip.removeprefix("::ffff:") in ("127.0.0.1", "::1")
    (os.killpg if name == "SIGINT" else os.kill)(process.pid, getattr(signal, name))
    wait_for(lambda: not any(map(_lives, ours)), seconds=10)
    assert process.wait() != 0
    (path,) = kit.folder.glob("report/transcripts/*.json")
    assert json.loads(path.read_text())["transcripts"]
    assert kit("judge", "report", report=None).code == 2


_STUBBORN = """
import pathlib, time

def test_never_ends(engine):
    while True:
        try:
            pathlib.Path("waiting").touch()
            time.sleep(600)
        except KeyboardInterrupt:
            pass
"""


def test_a_worker_that_will_not_stop_is_not_waited_for(warm):
    """xdist alone would wait for 10 s, whatever the machine's speed."""
    process = warm.start("check", *ONE_ENGINE, warm.write("test_it.py", HEADER + _STUBBORN), "-n1")
    wait_for((warm.folder / "waiting").exists)
    process.terminate()
    assert process.wait(9.5) == 2
    wait_for(lambda: not warm.processes(), seconds=10)


def _lives(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


_SHORT_OF_MEMORY = """
from vllm_spyre_tests._processes import machine

def test_it(engine, prompts, monkeypatch):
    plain = Request(prompts.of_length(12))
    letters = [chr(token) for token in range(33, 127)]
    first = engine.run(plain.but(prompt=prompts.of_length(12)) for _ in range(12))
    prompt = next(out.prompt for out in first.outputs if chr(out.tokens[0]) in letters)
    transcript = engine.run([Request(prompt, bad_words=letters)])
    engines = engine._recorder._engines
    engine._recorder.reference.unload()
    monkeypatch.setattr(machine, "free_memory", lambda: 10**6 if engines.running else 10**10)
    assert_matches_reference(transcript)
"""


@pytest.mark.long
def test_a_leak_shows_although_the_engine_gives_way_to_the_reference(warm):
    """In this release of the plugin, bad words outlive their request."""
    test = warm.write("test_it.py", HEADER + _SHORT_OF_MEMORY)
    result = warm("check", *ONE_ENGINE, test, VLLM_SPYRE_TESTS_CACHE=str(warm.folder / "cold"))
    assert "memory is short" in result.output
    assert result.case("test_it")["findings"] == ["leak"]


def test_an_engine_in_a_process_of_its_own_runs_its_exit_handlers(tmp_path):
    """A card's runtime lets go of the card in one."""
    (tmp_path / "runtime.py").write_text(
        "import atexit, pathlib, time\n"
        "def main(wire):\n"
        f"    atexit.register(lambda: (time.sleep(0.3), pathlib.Path({str(tmp_path / 'done')!r}).touch()))\n"
        "    wire.send('up')\n"
        "    time.sleep(60)\n"
    )
    launcher = Service(LAUNCHER, [], {"PYTHONPATH": str(tmp_path)})
    try:
        child = Child(launcher.folder, "runtime:main", {}, grace=30)
        assert child.receive(30) == "up"
        child.ending(wait=0.2)
        child.close()
    finally:
        launcher.close()
    assert (tmp_path / "done").exists()
