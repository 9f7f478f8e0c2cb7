"""Inputs that would take the judge for ever are refused, or called inconclusive."""

import json
import sys

import pytest

from tests import honest
from vllm_spyre_tests import Constraint, Output, Request, Transcript, UsageError
from vllm_spyre_tests._base import files
from vllm_spyre_tests._records import Scenario


def answered(constraint, text):
    request = Request([1, 2], max_tokens=len(text), logprobs=None, constraint=constraint)
    output = Output(request=0, tokens=list(text.encode()), text=text, finish_reason="length")
    return Transcript(requests=[request], outputs=[output])


@pytest.mark.long
@pytest.mark.parametrize(
    ("constraint", "text", "words"),
    [
        ({"regex": "("}, "a", "invalid regex"),
        ({"regex": "(" * 5000 + ")" * 5000}, "a", "invalid regex"),
        ({"regex": "((a{1000}){1000}){1000}"}, "a", "repeats written out"),
        ({"regex": "(?:" * 22 + "a" + ")+" * 22}, "a", "repeats written out"),
        ({"regex": "(?x)(?:a{2000}) (?#b){2000}"}, "a", "repeats written out"),
        ({"regex": "(a|aa|aaa|a.)+$x"}, "a" * 90 + "\n!", "backtracks"),
        ({"json_schema": {"type": "strnig"}}, "1", "invalid schema"),
        ({"json_schema": {"pattern": "^(a+)+$"}}, '"' + "a" * 60 + '!"', "backtracks"),
        ({"json_schema": {"$ref": "#"}}, "1", "RecursionError"),
        ({"json_schema": {"$ref": "other.json"}}, "1", "cannot be applied"),
    ],
    ids=range(10),
)
def test_a_constraint_that_cannot_be_judged_is_no_pass(tiny, constraint, text, words):
    sound = honest.asking(honest.transcript(tiny), constraint=Constraint(regex="(?s).*"))
    verdict = honest.verdict(tiny, sound, answered(Constraint(**constraint), text))
    (check,) = [check for check in verdict.checks if check.name == "grammar"]
    assert (check.answer, words in check.reason) == ("cannot tell", True)
    assert verdict.outcome != "passed"


def nested(depth):
    return {"not": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"requests": [{"prompt": [1]}] * 20_001}, "at most 20000"),
        ({"requests": [{"prompt": [1], "temperature": 1, "n": 10**9}]}, "20000"),
        ({"requests": [{"prompt": [1], "temperature": 1, "n": 15_000}] * 2}, "30,000 samples"),
        ({"requests": [{"prompt": [1], "constraint": {"json_schema": nested(64)}}]}, "64 deep"),
        ({"requests": [{"prompt": [1]}], "engine": {"engine_args": nested(400)}}, "64 deep"),
    ],
)
def test_a_scenario_beyond_a_limit_is_refused(tmp_path, fields, words):
    (path := tmp_path / "s.json").write_text(json.dumps({"format": 1, **fields}))
    with pytest.raises(UsageError, match=words):
        files.load(Scenario, path, "scenario")


def test_the_work_of_judging_grows_in_step_with_the_failing_requests(tiny):
    """Work is counted in lines of Python, which no other job on the machine changes."""
    right = honest.transcript(tiny, max_tokens=2)
    wrong = right[0].but(tokens=[right[0].tokens[0], 7], logprobs=None, text="?", arrived=0)
    wrong = wrong.but(prefill_steps=[0], token_steps=[0, 1], new_salt=True)
    request = right.requests[0].but(logprobs=None)
    known = {
        "id": "k",
        "plugin": "p",
        "reason": "",
        "tests": ["*"],
        "findings": ["token"],
        "settings": ["top_k", "stop"],
    }

    def work(count):
        requests = [request.but(cache_salt=str(n)) for n in range(count)]
        outputs = [wrong.but(request=n) for n in range(count)]
        transcript, lines = Transcript(requests=requests, outputs=outputs), 0

        def count_lines(*_):
            nonlocal lines
            lines += 1
            return count_lines

        previous = sys.gettrace()
        sys.settrace(count_lines)
        try:
            assert honest.verdict(tiny, transcript, known_failures=[known]).outcome == "failed"
        finally:
            sys.settrace(previous)
        return lines

    work(1)  # fills the caches
    assert work(400) < 10.2 * work(40)
