"""Prompt files in the forms that people have them."""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest

from vllm_spyre_tests import Prompts, UsageError
from vllm_spyre_tests._config import Conversation, read_prompts
from vllm_spyre_tests._models import locate

CASES = Path(__file__).with_name("cases")
_TABLE = ('Behave like a shell, and "answer" briefly.\nSecond line', "Write four lines about rain")
_LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
_USER = {"role": "user", "content": "one"}


def lines(*entries):
    return "\n".join(map(json.dumps, entries))


@pytest.fixture
def read(tmp_path):
    def saved_and_read(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_prompts(tmp_path / name)

    return saved_and_read


@pytest.mark.parametrize(
    ("name", "prompts"),
    [
        ("prompts.csv", _TABLE),
        ("prompts-array.json", ("First prompt", "Second prompt")),
        ("prompts-sharegpt.json", ("How deep is a fathom?", "Name a kind of knot.")),
    ],
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\n")])
def test_samples_however_they_are_saved_or_named(read, name, prompts, encoding, newline):
    text = (CASES / name).read_text().replace("\n", newline)
    assert read(name.upper(), text, encoding) == read("export.dat", text, encoding) == prompts


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.tsv", "id\tPrompt \n1\tone\n\t\n2\ttwo, three\n"),
        ("p.csv", "prompt;note\none;a\ntwo, three;\n"),
        ("p.csv", 'question\none\n"two, three"'),
        ("p.json", json.dumps({"prompts": ["one", {"text": "two, three"}]}, indent=1)),
        ("p.json", lines("one", {"prompt": "two, three", "text": "other"})),
        ("p.jsonl", lines({"custom_id": "a", "body": {"prompt": ["one", "two, three"]}})),
        ("p.jsonl", lines({"body": {"messages": [_USER]}}, {"body": {"input": "two, three"}})),
        (
            "p.jsonl",
            lines([_USER], [{"role": "user", "content": [{"type": "text", "text": "two, three"}]}]),
        ),
        ("p", lines("one", {"prompt": "two, three"})),
        ("p", lines("one", "two, three")),
        ("p", 'prompt\none\n"two, three"'),
        (
            "p.json",
            json.dumps([{"role": "a", "prompt": "one"}, {"role": "user", "prompt": "two, three"}]),
        ),
        ("p.prompts", "one\n\ntwo, three\n"),
    ],
)
def test_other_forms(read, name, text):
    assert read(name, text) == ("one", "two, three")


def test_plain_lines_may_have_commas_quotes_and_brackets(read):
    text = ("[INST] Hello, you", '"Did you lock it, then?', 'No," she said')
    assert read("p.txt", "\n".join(text)) == text
    text = ("Given a question, text, and context, answer.", "Say a, b, c")
    assert read("p.prompts", "\n".join(text)) == text
    assert read("p.tsv", 'id\tprompt\n1\t"Hello" in French is') == ('"Hello" in French is',)
    assert read("p.txt", '"Hello"\n"you"') == ('"Hello"', '"you"')


def test_a_conversation_goes_up_to_the_users_last_turn(read):
    turns = [
        {"role": r, "content": r} for r in ("system", "user", "assistant", "user", "assistant")
    ]
    (prompt,) = read("p.json", json.dumps({"messages": turns}))
    assert prompt.messages == tuple(turns[:4])


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("p.csv", "one\ntwo\n", "Call it"),
        ("p.csv", "text,question\na,b\n", "not clear which"),
        ("p.csv", "prompt\none, two\n", "line 2 has more cells"),
        ("p.csv", "id,prompt\n1,\n", "line 2 has no prompt"),
        ("p.csv", 'prompt\n"one\n', "quotes"),
        ("p.dat", 'a,b\n1,"one\ntwo"\n', "Call it"),
        ("p.txt", "id\tprompt\n1\tone\n", "plain lines or a .tsv"),
        ("p.txt", '["one", "two"]', "plain lines or a .json"),
        ("p", "id,query\n1,hello\n2,bye\n", "Call it"),
        ("p", '[\n "one",\n "two",\n]', "not valid JSON"),
        ("p.tsv", 'id\tprompt\n1\t"To be\n2\tHi\n3\tA nail of 5"', "4 rows if they are text"),
        ("p.json", '[{"conversations": []}]', "no turn of the user"),
        ("p.yaml", "- one\n", "not .yaml"),
        ("p.json", '[{"instruction": "a", "input": "b"}]', "entry 1: it is not clear"),
        ("p.json", "[[1, 2]]", "scenario file"),
        ("p.json", "[]", "no prompt"),
        ("p.json", '[{"role": "assistant", "content": "a"}]', "no turn of the user"),
        ("p.json", '[{"role": "user", "content": [{"type": "image_url"}]}]', "only text"),
        ("p.jsonl", '"one"\n{"prompt": \n', "line 2 is not valid JSON"),
        ("p.jsonl", '"\\ud83d"', "surrogate"),
        ("p.txt", _LFS, "Git LFS pointer"),
        ("p.csv", _LFS, "Git LFS pointer"),
    ],
)
def test_what_is_unclear_is_refused(read, name, text, words):
    with pytest.raises(UsageError, match=words):
        read(name, text)


def test_a_pipe_reaches_the_workers_and_a_long_prompt_spares_the_others(warm, tiny):
    os.mkfifo(pipe := warm.folder / "pipe")
    text = lines("one", {"messages": [_USER]}, "long " * 20_000, "four")
    threading.Thread(target=pipe.write_text, args=[text], daemon=True).start()
    result = warm(
        "check",
        "--model",
        "tiny-llama",
        "--mode",
        "chunked",
        "--prompts",
        pipe,
        "-k",
        "own_prompts",
        "-n1",
    )
    assert (result.code, [*result.outcomes.values()]) == (0, ["passed", "skipped", "passed"])
    assert "is too long, with 100001 tokens" in result.output, "a token a byte, and BOS"
    stored = json.loads(min(result.folder.glob("transcripts/*")).read_text())
    asked = [tuple(request["prompt"]) for request in stored["transcripts"][0]["requests"]]
    assert asked == [tiny.encode("one"), tiny.chat([_USER])]


def test_a_conversation_that_the_template_rejects_is_joined(references, tmp_path):
    folder = shutil.copytree(locate.on_disk("tiny-llama", None, None), tmp_path / "strict")
    (folder / "chat_template.jinja").write_text("{{ raise_exception('roles must alternate') }}")
    prompts = Prompts(references.of(str(folder), None, "decoder", False), "")
    assert prompts.of_text(Conversation.of([_USER])) == prompts.encode("one")
