"""The reference agrees with Hugging Face's own `generate()`, and its cache is safe."""

import json
import random
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

from tests import honest
from tests.kit import ROOT, beside
from vllm_spyre_tests import Output, Request
from vllm_spyre_tests._base import Cache, NoRoom
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge import Judge
from vllm_spyre_tests._models import contents, locate
from vllm_spyre_tests._processes import machine
from vllm_spyre_tests._records import Query
from vllm_spyre_tests._reference import Reference
from vllm_spyre_tests._session import References

_GENERATE = """
import json, sys, torch
from transformers import AutoModelForCausalLM
for folder in sys.argv[2:]:
    model = AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([json.loads(sys.argv[1])])
    options = dict(max_new_tokens=40, do_sample=False, eos_token_id=-1, pad_token_id=0)
    runs = [model.generate(ids, **options, **extra) for extra in ({"repetition_penalty": 1.0}, {})]
    print(json.dumps([run[0, ids.shape[1]:].tolist() for run in runs]))
"""


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(locate.on_disk("tiny-llama", None, None), tmp_path / "a model")


@pytest.mark.long
def test_it_picks_what_generate_picks(references, tiny, copy):
    (copy / "generation_config.json").write_text('{"repetition_penalty": 1.8}')
    folders = [copy, locate.on_disk("tiny-granite", None, None)]
    prompt = tiny.encode("The quick brown fox jumps over the lazy dog; 0123456789")
    command = [sys.executable, "-c", _GENERATE, json.dumps(prompt), *folders]
    runs = [json.loads(line) for line in subprocess.check_output(command).splitlines()]

    def is_right(folder, tokens, **settings):
        reference = references.of(str(folder), None, "decoder", False)
        request = Request(prompt, max_tokens=40, logprobs=None, **settings)
        judge = Judge(honest.FLOAT32, reference, FEATURES)
        return not judge.wrong_picks(request, Output(request=0, tokens=tokens))

    for folder, (plain, _) in zip(folders, runs, strict=True):
        assert is_right(folder, plain)
    plain, penalised = runs[0]
    assert penalised != plain
    assert not is_right(copy, penalised)
    assert is_right(copy, penalised, repetition_penalty=1.8)


def test_a_batch_gives_what_each_query_gives_alone(tiny):
    queries = [
        Query(request=Request(range(n)), tokens=range(5, 5 + m))
        for n, m in ((30, 4), (22, 9), (2, 1))
    ]
    # Another sample is another entry in the cache.
    for query, together in zip(queries, tiny.expect(queries), strict=True):
        for a, b in zip(tiny.expect([query.but(sample=1)])[0].tokens, together.tokens, strict=True):
            assert a.logprobs == pytest.approx(b.logprobs, abs=1e-4)


def test_split_characters_become_text_when_they_are_whole(tiny):
    tokens = (*"a🎉".encode(), 258, 0xE6)
    (expected,) = tiny.expect([Query(request=Request([65]), tokens=tokens)])
    assert [token.piece for token in expected.tokens] == ["a", "", "", "", "🎉", "", ""]
    assert expected.unfinished == ("", "\ufffd")


def test_a_hit_loads_nothing(tiny):
    right = honest.transcript(tiny)
    assert honest.verdict(tiny, right).outcome == "passed"

    def unreachable(*_):
        raise AssertionError("the reference was asked")

    cut_off = Reference(
        tiny.weights, locate.on_disk("tiny-llama", None, None), unreachable, unreachable, FEATURES
    )
    assert honest.verdict(cut_off, right).outcome == "passed"


def test_the_fingerprint_follows_the_contents_and_not_the_place(tiny, copy):
    assert contents.fingerprint(copy) == tiny.weights.fingerprint
    data = bytearray((copy / "model.safetensors").read_bytes())
    data[-2] ^= 1
    (copy / "model.safetensors").write_bytes(data)
    assert contents.fingerprint(copy) != tiny.weights.fingerprint


@pytest.mark.parametrize("size", [1, 100_000], ids=["in_the_index", "in_a_file"])
@pytest.mark.parametrize("damage", [b"", b"\xff\x00" * 9000, None], ids=["empty", "junk", "a_bit"])
def test_a_damaged_entry_is_a_miss(tmp_path, damage, size):
    answer, cache = random.Random(0).randbytes(40 + size).hex(), Cache(tmp_path)
    cache.put("question", answer)
    assert cache.get("question") == answer
    cache._store.close()
    part = zlib.compress(json.dumps(answer).encode(), 1)[20:30]
    (path,) = (p for p in tmp_path.rglob("*") if p.is_file() and part in p.read_bytes())
    flipped = path.read_bytes().replace(part, bytes([part[0] ^ 1]) + part[1:])
    path.write_bytes(flipped if damage is None else damage)
    assert Cache(tmp_path).get("question") is None
    Cache(tmp_path).put("question", answer)
    assert Cache(tmp_path).get("question") == answer


def test_the_cache_is_bounded(tmp_path):
    cache, draw = Cache(tmp_path, limit=10**6), random.Random(0)
    for number in range(100):
        cache.put(number, draw.randbytes(50_000).hex())
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.val")) <= 10**6
    assert cache.get(99)


def test_a_cache_that_cannot_be_written_is_only_slower(tmp_path):
    (tmp_path / "file").touch()
    cache = Cache(tmp_path / "file" / "cache")
    cache.put("question", 1)
    assert cache.get("question") is None


def test_a_reference_that_does_not_fit_says_so(services, copy, monkeypatch):
    (copy / "generation_config.json").write_text(json.dumps({"unique": str(copy)}))
    reference = References(services, None).of(str(copy), None, "decoder", False)
    monkeypatch.setattr(machine, "free_memory", lambda: 10**6)
    with pytest.raises(NoRoom, match="--record-only"):
        reference.expect([Query(request=Request([1]), tokens=[2])])


@pytest.mark.long
def test_a_long_sequence_needs_no_square_of_memory():
    script, length = Path(__file__).parents[1] / "benchmarks/reference.py", 12_000
    printed = subprocess.check_output([sys.executable, "-P", script, str(length)])
    memory = json.loads(printed.splitlines()[-1])
    assert memory["peak"] - memory["loaded"] < 3 * length**2, "a float32 mask alone would take 4"


@pytest.mark.long
@pytest.mark.parametrize("version", ["==4.53.0", ">=5.26"], ids=["oldest", "newest"])
def test_the_reference_holds_on_each_end_of_the_transformers_that_the_kit_allows(kit, version):
    """The stored run has a real engine's answers on Llama, and on LLaVA-NeXT with its Granite."""
    path = beside(kit.folder / "other", f"transformers{version}")
    result = kit("judge", ROOT / "tests/stored/format-3/run", PYTHONPATH=path)
    assert (result.code, sorted(result.outcomes.values())) == (0, ["known_failure", "passed"])
