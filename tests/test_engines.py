"""What the kit reads from a real engine, and what it makes of engines that differ."""

import json
import shutil
from pathlib import Path

import psutil
import pytest
from tokenizers import Tokenizer, decoders, models

from tests.kit import HEADER, ONE_ENGINE
from vllm_spyre_tests import Engine, Prompts, Request, Transcript
from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._config import Options, Settings
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._models import locate
from vllm_spyre_tests._plan import plan
from vllm_spyre_tests._session import Services, Session, probe_requests
from vllm_spyre_tests._vllm import Reply

CASES = Path(__file__).with_name("cases")
_CHANGE_EAGER = """
from vllm_spyre_tests._backends import registry
eager = registry.load("eager")
"""


def test_a_size_that_the_platform_overrides_fails_with_that_cause(warm):
    change = "own = eager.environment\neager.environment = lambda s: {**own(s), 'VLLM_DT_CHUNK_LEN': '256'}"
    warm.write("change.py", _CHANGE_EAGER + change)
    result = warm(
        "check",
        "--model",
        "tiny-llama",
        "--mode",
        "chunked",
        "-m",
        "basic",
        "-p",
        "change",
        PYTHONPATH=".",
    )
    assert result.code == 1
    assert "chunk size 128 was asked for, and 256 ran" in result.output


def test_sizes_in_engine_args_become_the_shapes(tmp_path):
    entry = (
        '{ id = "tiny-llama", engine_args = { max_num_seqs = 8, max_num_batched_tokens = 256 } }'
    )
    (tmp_path / "vllm-spyre-tests.toml").write_text(f"models = [{entry}]")
    shapes = plan(Settings(Options(mode=["chunked"]), tmp_path), FEATURES)[0].setup.shapes
    assert (shapes.slots, shapes.chunk) == (8, 256)


def test_a_backend_that_refuses_seeds_is_sent_none(warm):
    warm.write("change.py", _CHANGE_EAGER + "eager.capabilities = ['raw_logprobs']")
    selection = "top_k-churn or seed-alone or sampling_repeats or (random_workload and 1)"
    result = warm("check", *ONE_ENGINE, "-k", selection, "-p", "change", PYTHONPATH=".")
    assert sorted(result.outcomes.values()) == ["passed", "passed", "skipped", "skipped"]
    assert not any('"seed":' in path.read_text() for path in result.folder.glob("transcripts/*"))


def test_a_known_failure_costs_no_start_where_starts_are_costly(warm):
    spy = """
eager.costly_starts = True
claim = eager.claim_devices
eager.claim_devices = lambda *args: print("START", file=open("starts", "a")) or claim(*args)
"""
    warm.write("change.py", _CHANGE_EAGER + spy)
    selection = "allowed_token_ids-alone or allowed_token_ids-last or bad_words-alone or top_k-last"
    result = warm("check", *ONE_ENGINE, "-k", selection, "-p", "change", PYTHONPATH=".")
    assert sorted(result.outcomes.values()) == ["known_failure"] * 2 + ["passed", "skipped"]
    assert (warm.folder / "starts").read_text().count("START") == 1


def test_the_probe_is_as_wide_as_what_could_have_leaked(tiny, tmp_path):
    (tmp_path / "vllm-spyre-tests.toml").write_text("hardware.cpu.shapes.slots = 32")
    spec = plan(Settings(Options(model=["tiny-llama"], mode=["chunked"]), tmp_path), FEATURES)[0]

    def width(requests, every_slot=False):
        used = [Transcript(requests=requests)]
        return len(probe_requests(spec, used, Prompts(tiny, ""), every_slot))

    plain = Request([1])
    assert width([plain] * 32) == 1
    assert width([plain, plain, plain.but(bad_words=["a"]), plain.but(phase=1)]) == 3
    assert width([plain], every_slot=True) == 32


_MESSAGES = """
def test_it(engine, prompts):
    said = [{"role": "user", "content": "Hi"}]
    engine.run([Request(prompts.encode("Something else"), messages=said)])
"""


def test_messages_reach_an_offline_engine(warm):
    result = warm("check", *ONE_ENGINE, warm.write("test_it.py", HEADER + _MESSAGES))
    assert result.case("test_it")["findings"] == ["prompt"]


def test_a_seed_of_minus_one_passes(warm):
    assert warm("replay", CASES / "seed-minus-one.json").code == 0


def test_a_servers_columns_are_kept_apart():
    reply = Reply(0, Request([1], logprobs=1))
    columns = {
        "tokens": ["token_id:6"],
        "token_logprobs": [-1.0],
        "top_logprobs": [{"token_id:5": -2.0}],
    }
    reply.add({"choices": [{"index": 0, "token_ids": [5], "logprobs": columns}]})
    (output,) = reply.outputs()
    assert (output.tokens, output.labelled, output.logprobs) == ((5,), ((6, -1.0),), ({5: -2.0},))


@pytest.mark.long
def test_trials_stay_within_vllms_limit_on_bad_words(services, tmp_path, monkeypatch):
    """SmolLM2 favours more words than vLLM takes. Hugging Face's answers serve as the baseline."""
    from vllm_spyre_tests.suite._trials import Trials

    settings = Settings(
        Options(model=["HuggingFaceTB/SmolLM2-135M-Instruct"], mode=["chunked"]), tmp_path
    )
    recorder = Session(settings, services).recorder(plan(settings, FEATURES)[0], "trial")

    def baseline(requests):
        outputs = [recorder.reference.greedy(r).but(request=n) for n, r in enumerate(requests)]
        return Transcript(requests=requests, outputs=outputs)

    monkeypatch.setattr(recorder, "baseline", baseline)
    request = Trials(Engine(recorder), Prompts(recorder.reference, "")).bad_words().request
    assert 100 < 2 * len(request.bad_words) <= 128


_INVALID_BYTES = """
@pytest.mark.parametrize("seed", range(3))
def test_it(engine, prompts, seed):
    engine.run(
        Request([257, 97, 98 + n], max_tokens=30, temperature=3.0, seed=4 * seed + n) for n in range(4)
    )
"""


def test_vllms_handling_of_byte_fallback_is_not_blamed(warm):
    folder = shutil.copytree(locate.on_disk("tiny-llama", None, None), warm.folder / "fallback")
    words = {
        n: chr(n) if chr(n).islower() else f"▁{chr(n)}" for n in range(65, 123) if chr(n).isalpha()
    }
    vocabulary = {words.get(n, f"<0x{n:02X}>"): n for n in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<pad>", "<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    test = warm.write("test_it.py", HEADER + _INVALID_BYTES)
    result = warm("check", "--model", folder, "--mode", "continuous", test)
    assert (result.code, result.report["summary"]["passed"]) == (0, 3)

    path = min(result.folder.glob("transcripts/*.json"))
    stored = json.loads(path.read_text())
    output = stored["transcripts"][0]["outputs"][0]
    output["text"] = "".join(letter for letter in output["text"] if not letter.isalpha())
    path.write_text(json.dumps(stored))
    assert "[text]" in warm("judge", result.folder, report=None).output


def test_an_engine_that_refuses_odd_sizes_skips_with_its_cause(warm):
    careless = "eager.whole_blocks = False\neager.shape_problem = lambda setup: None\neager.may_refuse = None"
    warm.write("change.py", _CHANGE_EAGER + careless)
    selection = ("--model", "tiny-llama", "--mode", "chunked", "-k", "odd_slots")
    (case,) = warm("check", *selection, "-p", "change", PYTHONPATH=".").report["cases"]
    assert (case["outcome"], "refuses off_grid" in case["message"]) == ("skipped", True)


def test_a_launcher_is_ended_only_by_its_owner():
    backend, owner = registry.load("sendnn"), Services()
    try:
        folder = owner.launcher(backend)
        Services(shared=owner.addresses).end_launcher(folder)
        assert folder.exists()
        owner.end_launcher(folder)
        assert not folder.exists()
        assert owner.launcher(backend).exists()
    finally:
        owner.close()


def test_the_users_folder_for_sockets_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RPC_BASE_PATH", str(tmp_path))
    services = Services()
    try:
        address = str(services.launcher(registry.load("sendnn")))
        (launcher,) = (child for child in psutil.Process().children() if address in child.cmdline())
        assert launcher.environ()["VLLM_RPC_BASE_PATH"] == str(tmp_path)
    finally:
        services.close()
