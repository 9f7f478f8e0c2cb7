"""Mistral's own format gives the reference, and the fingerprint, that Hugging Face's files give."""

import json
import shutil

import pytest

from tests import honest
from vllm_spyre_tests import UsageError
from vllm_spyre_tests._base import NoReference
from vllm_spyre_tests._models import contents, locate


def copy_of(layout, parent):
    return shutil.copytree(locate.fetch(f"layout:{layout}", None, None), parent / layout)


@pytest.mark.parametrize("layout", ["mistral_alone", "mistral_beside", "tekken", "bin"])
def test_the_reference_reads_each_as_the_same_model(references, layout):
    plain = references.of("layout:plain", None, "decoder", False)
    other = references.of(f"layout:{layout}", None, "decoder", False)
    text = "The lighthouse keeper, in 東京"
    assert other.encode(text) == plain.encode(text)
    assert other.decode(plain.encode(text), skip_special=True) == text
    verdict = honest.verdict(other, honest.transcript(plain))
    assert (verdict.outcome, verdict.tokens_checked > 0) == ("passed", True)


def test_mistrals_tokenizer_frames_a_chat(references):
    reference = references.of("layout:mistral_alone", None, "decoder", False)
    assert reference.chat([{"role": "user", "content": "Hi"}]) == (
        1,
        3,
        *reference.encode("Hi")[1:],
        4,
    )


def test_a_second_format_changes_neither_the_fingerprint_nor_the_size(tmp_path):
    folder = copy_of("mistral_beside", tmp_path)
    both = contents.fingerprint(folder), contents.float32_size(folder)
    (folder / "consolidated.safetensors").unlink()
    assert (contents.fingerprint(folder), contents.float32_size(folder)) == both
    assert contents.lacks_mistrals_weights(folder)


def test_a_stored_fingerprint_of_both_formats_still_matches(references, tmp_path):
    folder = copy_of("mistral_beside", tmp_path)
    reference = references.of(str(folder), None, "decoder", False)
    stored = reference.weights.but(fingerprint=contents.fingerprint(folder, both_formats=True))
    assert stored != reference.weights
    assert references.recorded(stored, None, False) is reference


@pytest.mark.parametrize("file", ["params.json", "tekken.json", "consolidated.safetensors"])
def test_each_of_its_files_is_in_the_fingerprint(tmp_path, file):
    folder = copy_of("mistral_alone", tmp_path)
    before = contents.fingerprint(folder)
    (folder / file).write_bytes((folder / file).read_bytes() + b" ")
    assert contents.fingerprint(folder) != before


def test_what_the_reference_cannot_follow_is_refused_by_name(references, tmp_path):
    params = (folder := copy_of("mistral_alone", tmp_path)) / "params.json"
    given = json.loads(params.read_text())
    params.write_text(json.dumps(given | {"moe": {"num_experts": 8}}))
    with pytest.raises(NoReference, match="'moe'"):
        references.of(str(folder), None, "decoder", False).encode("a")
    del given["hidden_dim"]
    params.write_text(json.dumps(given))
    with pytest.raises(UsageError, match="'hidden_dim', so it is not Mistral's"):
        contents.config(folder)
