"""Starting a server, failing to, and judging one that is already running."""

import os
import socket
import subprocess
import sys
import urllib.request

import pytest

from tests.kit import ONE_ENGINE, wait_for
from vllm_spyre_tests import Request
from vllm_spyre_tests._config import Options, Settings
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._models import locate
from vllm_spyre_tests._plan import plan
from vllm_spyre_tests._session import Session, service_environment
from vllm_spyre_tests._vllm import server

KEY = "a-key-that-must-stay-secret"


def test_a_server_that_dies_while_starting_gives_its_cause_and_command(warm):
    warm.write(
        "vllm-spyre-tests.toml",
        'models = [{ id = "tiny-llama", engine_args.worker_cls = "absent.Worker" }]',
    )
    result = warm(
        "check", *ONE_ENGINE, "-m", "server", "-k", "test_concurrent_clients or test_chat"
    )
    assert result.code == 1
    for case in result.report["cases"]:
        assert "No module named 'absent'" in case["message"]
        assert "vllm serve " in case["message"]


def test_a_port_clash_is_retried(services, tmp_path, monkeypatch):
    settings = Settings(Options(model=["tiny-llama"], mode=["static"]), tmp_path)
    spec = next(spec for spec in plan(settings, FEATURES) if spec.server)
    engines = Session(settings, services).engines
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = [server._free_port(), taken.getsockname()[1]]
        monkeypatch.setattr(server, "_free_port", ports.pop)
        try:
            assert len(engines.run(spec, [Request([1, 2])])[0].tokens) == 8
        finally:
            engines.stop()
    assert not ports


@pytest.fixture
def by_hand(kit):
    port = server._free_port()
    env = os.environ | service_environment(1) | kit.env | {"VLLM_API_KEY": KEY}
    env |= {"VLLM_SPYRE_DYNAMO_BACKEND": "eager", "VLLM_SPYRE_USE_CB": "1"}
    env |= {"VLLM_SPYRE_SIMPLE_COMPILE_BACKEND": "eager", "MASTER_PORT": str(server._free_port())}
    model = locate.on_disk("tiny-llama", None, None)
    flags = f"--host 127.0.0.1 --port {port} --max-model-len 512 --max-num-seqs 4 --no-enable-prefix-caching"
    # The plugin's workers meet on loopback, as they do when the kit starts them.
    start = (
        "from vllm_spyre_tests._vllm import rendezvous; rendezvous.host();"
        "from vllm.entrypoints.cli.main import main; main()"
    )
    env["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    process = subprocess.Popen(
        [sys.executable, "-c", start, "serve", model, *flags.split()], env=env
    )

    def is_up():
        assert process.poll() is None
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return opener.open(f"http://127.0.0.1:{port}/health")
        except OSError:
            return False

    wait_for(is_up)
    yield f"http://127.0.0.1:{port}"
    process.terminate()
    process.wait(30)


@pytest.mark.long
def test_base_url(warm, by_hand):
    long = ("--prompts", warm.write("prompts.txt", "long " * 40))
    result = warm("check", "--base-url", by_hand, "--model", "tiny-llama", *long, VLLM_API_KEY=KEY)
    assert (result.code, result.case("own_prompts")["outcome"]) == (0, "passed")
    assert result.report["summary"]["passed"] > 10
    assert "control of the engine" in result.case("test_one_request")["message"]

    one = ("check", "--base-url", f"{by_hand}/v1/", "-k", "concurrent")
    other_weights = warm(*one, "--model", "tiny-granite", VLLM_API_KEY=KEY)
    assert (other_weights.code, other_weights.case("concurrent")["findings"][0]) == (1, "logprob")
    wrong_key = warm(*one, "--model", "tiny-llama", VLLM_API_KEY="wrong")
    assert wrong_key.code == 1
    assert "VLLM_API_KEY" in wrong_key.output
    stored = [path.read_text() for path in result.folder.rglob("*.*") if path.is_file()]
    assert not any(KEY in text for text in [result.output, other_weights.output, *stored])

    load = ("fuzz", "--base-url", by_hand, "--model", "tiny-granite", "--seed", "1")
    assert warm(*load, report="found", VLLM_API_KEY=KEY).code == 1
    (finding,) = (warm.folder / "found/repro").iterdir()
    again = warm("replay", finding, "--base-url", by_hand, VLLM_API_KEY=KEY)
    assert (again.code, "logprob" in again.report["cases"][0]["findings"]) == (1, True)


@pytest.mark.long
def test_the_fuzzer_keeps_a_load_on_a_server(warm):
    result = warm("fuzz", "--server", "--mode", "prefix", "--minutes", "0.1", "--seed", "1")
    (case,) = result.report["cases"]
    assert (result.code, case["variant"], case["tokens_checked"] > 20) == (0, "server", True)
