"""Structured output: the text obeys, the ids spell it, and the picks are the model's."""

import numpy as np
import pytest

from tests import honest
from vllm_spyre_tests import Constraint, Request
from vllm_spyre_tests._judge import violation
from vllm_spyre_tests._records import Query
from vllm_spyre_tests._reference import Grammar

DIGITS = list(b"0123456789")


def digits(tiny, pick, logprobs, sign=1):
    def masked(row):
        return np.where(np.isin(np.arange(len(row)), DIGITS), sign * row, -np.inf)

    request = Request(
        [1, 2], max_tokens=4, constraint=Constraint(regex="[0-9]{9}"), logprobs=logprobs
    )
    return honest.written(tiny, [request], pick, masked)


@pytest.mark.parametrize("logprobs", [None, 5, 20])
def test_the_least_likely_legal_token_fails(tiny, logprobs):
    assert honest.verdict(tiny, digits(tiny, honest.greedily, logprobs)).outcome == "passed"
    for wrong in (
        digits(tiny, lambda row, _: min(DIGITS, key=row.__getitem__), logprobs),
        digits(tiny, honest.greedily, logprobs, sign=-1),
    ):
        assert honest.verdict(tiny, wrong).outcome == "failed"


def test_no_letter_is_legal_inside_a_character(tiny):
    request = Request([1, 2], constraint=Constraint(regex=".*"))
    (expected,) = tiny.expect([Query(request=request, tokens=list("é".encode()))])
    assert [bool(token.legal) for token in expected.tokens] == [True, False]


def test_min_tokens_holds_back_the_end_only_while_the_grammar_can_go_on(tiny):
    eos = tiny.vocabulary.eos[0]
    right = digits(tiny, honest.greedily, None)
    ended = honest.spoiled(right, tokens=(*right[0].tokens, eos), finish_reason="stop")
    for pattern, outcome in {"[0-9]{4}": "passed", "[0-9]{4,}": "failed"}.items():
        fields = {"max_tokens": 9, "min_tokens": 8, "ignore_eos": False}
        asked = honest.asking(ended, constraint=Constraint(regex=pattern), **fields)
        assert honest.verdict(tiny, asked).outcome == outcome


def test_an_answer_that_its_grammar_ended_with_an_error_points_at_the_sampler(tiny):
    ended = honest.spoiled(digits(tiny, honest.greedily, None), finish_reason="error")
    verdict = honest.verdict(tiny, honest.asking(ended, max_tokens=9))
    assert (verdict.findings, verdict.diagnosis.area) == (("length",), "sampler")


def test_ids_must_spell_the_text(tiny):
    right = digits(tiny, honest.greedily, None)
    right = honest.asking(right, constraint=Constraint(regex="[0-9]{4}"), max_tokens=9)
    stopped = honest.spoiled(right, finish_reason="stop")
    assert honest.verdict(tiny, stopped).outcome == "passed"
    other = f"{(int(right[0].text) + 1) % 10_000:04}"
    assert honest.verdict(tiny, honest.spoiled(stopped, text=other)).findings == ("text",)


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"stop": ["never"]}, "constraint"),
        ({"constraint": Constraint(regex="[0-9]+"), "min_tokens": 6}, "length"),
    ],
)
def test_a_constraint_is_no_licence_to_stop_early(tiny, settings, kind):
    stopped = honest.spoiled(digits(tiny, honest.greedily, None), finish_reason="stop")
    assert honest.verdict(tiny, honest.asking(stopped, max_tokens=9, **settings)).findings == (
        kind,
    )


def test_logits_are_not_taken_for_logprobs_under_a_mask(tiny):
    raised = honest.shifted(digits(tiny, honest.greedily, 5), 50)
    assert honest.verdict(tiny, raised).findings == ("logprob",)


_SCHEMA = Constraint(
    json_schema={"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
)


def _of(schema):
    return Constraint(json_schema={"type": "object", "properties": {"n": schema}})


@pytest.mark.parametrize(
    ("constraint", "text", "whole", "fine"),
    [
        (Constraint(choice=["yes"]), "yes", True, True),
        (Constraint(choice=["yes"]), "ye", True, False),
        (Constraint(choice=["yes"]), "ye", False, True),
        (Constraint(regex="a{3}"), "aaab", True, False),
        (Constraint(regex="a{3}"), "b", False, False),
        (_SCHEMA, '{"a": 1}', True, True),
        (_SCHEMA, "{}", True, False),
        (_SCHEMA, '{ "a" \n', False, True),
        (_SCHEMA, '{"a": "x", ', False, False),
        (_SCHEMA, "{ once upon", False, False),
        (_SCHEMA, '{"a": 1} and so on', False, False),
        (_SCHEMA, "Once upon", False, False),
        (_of({"enum": [10, 20]}), '{"n": 1', False, True),
        (_of({"enum": [10, 20]}), '{"n": 3', False, False),
        (_of({"enum": [10, 20]}), '{"n": 1,', False, False),
        (_of({"enum": [10, 20]}), '{"n": 1}', True, False),
        (_of({"multipleOf": 5}), '{"n": 1', False, True),
        (_of({"maximum": -10}), '{"n": -1', False, True),
        (_of({"type": "number"}), '{"n": 1.', False, True),
        (_of({"type": "integer"}), '{"n": -', False, True),
        (_of({"const": "yes"}), '{"n": "ye', False, True),
        (_of({"const": "yes"}), '{"n": "no', False, False),
        (_of({"const": [1, 2]}), '{"n": [1', False, True),
        (_of({"pattern": "^ab$", "minLength": 2}), '{"n": "a', False, True),
        (_of({"type": "boolean"}), '{"n": tr', False, True),
        (_of({"items": {"required": ["x"]}}), '{"n": [{"x": 1}, {', False, True),
        (_of({"items": {"required": ["x"]}}), '{"n": [{}, {', False, False),
        (Constraint(json_object=True), '{"a": [1, "}"]}', True, True),
        (Constraint(json_object=True), '{"a', False, True),
        (Constraint(json_object=True), "[1]", True, False),
    ],
)
def test_constraints(constraint, text, whole, fine):
    assert (violation(constraint, text, whole) is None) == fine


@pytest.mark.parametrize(
    ("constraint", "whole", "done", "legal", "in_doubt"),
    [
        (Constraint(choice=["a.b", "ac"]), "ac", "a", [".b", "c"], ["b", "cc"]),
        (_SCHEMA, '{"a": 1}', '{"a":', [" ", " 2"], ["2", ' "']),
        (_SCHEMA, '{"a":1}', '{"a":', ["2", "-"], [" ", "x"]),
        (_SCHEMA, '{\n"a":1}', '{\n"a":', ["2", " "], ["  "]),
        (_of({"minimum": 3}), '{"n": 4}', '{"n": ', [], ["4"]),
        (Constraint(json_object=True), '{"k": [1, {"b": 2}]}', '{"k": [1, ', ["{", "true"], ["]"]),
    ],
)
def test_only_what_every_implementation_allows_counts_as_legal(
    constraint, whole, done, legal, in_doubt
):
    grammar = Grammar(constraint, whole)
    assert [piece for piece in (*legal, *in_doubt) if grammar.allows(done, piece)] == legal
