"""The checks of a request's rarer fields, of parsers and of a plugin's own metrics."""

import pytest

from tests import honest
from tests.test_support import measured  # noqa: F401
from vllm_spyre_tests import EngineFacts, EngineStep, Request
from vllm_spyre_tests._records import Bounds, Counts

TAGS = ((60, 61), (62, 63, 64))


def thinking(tiny, budget, obeyed):
    """The prompt ends one token into its reasoning. The end tag is forced after `obeyed` tokens."""
    request = Request((257, *TAGS[0], 70), thinking_token_budget=budget, thinking_tags=TAGS)

    def pick(row, said):
        forced = TAGS[1][len(said) + 1 - obeyed :] if len(said) + 1 >= obeyed else ()
        return forced[0] if forced else row.argmax()

    return honest.verdict(tiny, honest.written(tiny, [request], pick)).codes


@pytest.mark.parametrize(("budget", "obeyed"), [(0, 1), (1, 1), (4, 4)])
def test_reasoning_ends_with_its_budget(tiny, budget, obeyed):
    assert not thinking(tiny, budget, obeyed)


@pytest.mark.parametrize("obeyed", [3, 5, 99])
def test_reasoning_that_ends_early_or_late_fails(tiny, obeyed):
    assert thinking(tiny, 4, obeyed) == ("token.pick",)


def test_a_repetition_must_end_the_answer(tiny):
    request = Request((257, 70), max_tokens=5, logit_bias={65: 100})
    ran_on = honest.written(tiny, [request], lambda row, _: 65)
    detecting = {"repetition_detection": {"max_pattern_size": 2, "min_count": 3}}
    assert honest.verdict(tiny, honest.asking(ran_on, **detecting)).codes == ("length.long",)
    cut = honest.written(tiny, [request.but(max_tokens=3)], lambda row, _: 65)
    ended = honest.asking(
        honest.spoiled(cut, finish_reason="repetition"), max_tokens=5, **detecting
    )
    assert honest.verdict(tiny, ended).outcome == "passed"


def test_the_likeliest_ids_are_not_the_listed_ones(tiny):
    likeliest = honest.transcript(tiny, logprobs=2, max_tokens=1)
    listed = honest.asking(likeliest, logprob_token_ids=[*likeliest[0].logprobs[0]])
    assert honest.verdict(tiny, listed).outcome == "passed"
    others = honest.asking(likeliest, logprob_token_ids=(1, 2))
    assert honest.verdict(tiny, others).codes == ("listed_ids",)


@pytest.mark.parametrize(
    ("change", "codes"),
    [
        ({}, ()),
        ({"reasoning": "hm</think>"}, ("parse",)),
        ({"text": ""}, ("parse",)),
        ({"tool_calls": [{"name": "f", "arguments": '{"a": 2}'}]}, ("parse",)),
        ({"says_tool_calls": False}, ("parse",)),
    ],
)
def test_the_parts_of_an_answer_are_those_of_its_ids(tiny, change, codes):
    script = 'hm</think>So.<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
    ids, messages = tiny.encode(script, special=False), [{"role": "user", "content": "?"}]
    # At this temperature any token may be drawn, so the script is a right answer.
    request = Request((257, 70), max_tokens=len(ids), temperature=1e4, logprobs=None)
    said = honest.written(tiny, [request], lambda _, so_far: ids[len(so_far)])
    parts = {"reasoning": "hm", "text": "So.", "says_tool_calls": True}
    parts["tool_calls"] = [{"name": "f", "arguments": '{"a":1}'}]
    parsed = honest.spoiled(said, **parts | change)
    asked = honest.asking(parsed, messages=messages, tools=[{"name": "f"}])
    assert honest.verdict(tiny, asked).codes == codes


@pytest.mark.parametrize(("decoding", "codes"), [((1, 0), ()), ((1, 1), ("metrics.own",))])
def test_a_plugins_gauge_follows_the_steps(tiny, decoding, codes):
    right = honest.spoiled(honest.transcript(tiny, max_tokens=3), token_steps=(0, 1, 2))
    steps = [
        EngineStep(number=0, prefilled=[0]),
        *(EngineStep(number=n, decoded=[0]) for n in (1, 2)),
    ]
    prompt_tokens = len(right.requests[0].prompt)
    counted = right.but(
        steps=steps,
        counts=Counts(prompt_tokens=prompt_tokens, generated_tokens=3, finished={"length": 1}),
        own_metrics={step: {"acme:batch": value} for step, value in enumerate(decoding, start=1)},
    )
    claims = honest.FLOAT32.but(own_metrics={"acme:batch": "decoding"})
    assert honest.verdict(tiny, counted, claims=claims).codes == codes


@pytest.mark.parametrize(
    ("change", "wrong"),
    [({}, ""), ({"busy": 3.0}, "busy"), ({"idle": 0.0}, "idle"), ({"each": [2.5, 1.0]}, "each")],
)
def test_a_plugins_timings_must_add_up(tiny, change, wrong):
    meanings = {
        "starts": "start of each prefill step",
        "each": "seconds of each prefill step",
        "busy": "seconds in prefill steps",
        "idle": "seconds between prefill steps",
    }
    figures = {"starts": [100.0, 102.0], "each": [1.0, 1.0], "busy": 2.0, "idle": 1.0} | change
    timed = honest.spoiled(honest.transcript(tiny), prefill_steps=(0, 1), own_figures=figures).but(
        steps=[EngineStep(number=n, prefilled=[0]) for n in (0, 1)],
        bounds=Bounds(slots=2, tokens=128, context=512, block=64),
    )
    result = honest.verdict(tiny, timed, claims=honest.FLOAT32.but(own_figures=meanings))
    assert ("metrics.figure" in result.codes) == bool(wrong)
    assert not wrong or f"its {wrong} is" in result.message


def test_the_matrix_has_every_field_of_the_installed_vllm(tiny, measured):  # noqa: F811
    names = ("max_tokens", "logit_bias", "suffix", "brand_new")
    facts = EngineFacts(request_fields={"SamplingParams": names})

    def sending(transcript, *sent):
        outputs = [
            o.but(interface="SamplingParams", sent=("max_tokens", *sent))
            for o in transcript.outputs
        ]
        return honest.case(tiny, transcript.but(outputs=outputs), facts=facts)

    right = honest.transcript(tiny)
    deaf = honest.asking(right, logit_bias={right[0].tokens[0]: -100})
    refusal = honest.with_a_refusal(right, extra_fields={"suffix": "x"}, refused=True)
    refusal = refusal.but(outputs=[refusal[1].but(request=0)], requests=refusal.requests[1:])
    tally = measured(sending(right), sending(deaf, "logit_bias"), sending(refusal, "suffix"))
    (matrix,) = tally.support.values()
    states = [matrix.tables()["fields"][f"SamplingParams.{name}"].state for name in names]
    assert states == ["works", "fails", "refused", "not tested"]
