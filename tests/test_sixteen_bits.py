"""The verdict in 16 bits, on the reference's numbers with noise of a known size added."""

import math
import re
import tomllib

import numpy as np
import pytest

from tests import honest
from vllm_spyre_tests import Capability, Output, Request, Tolerance, Transcript
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge import Judge, prompt_as_answer
from vllm_spyre_tests._records import Query

NINE_BITS = honest.FLOAT32.but(dtype="float16", precision="dlfloat16")
CARD = NINE_BITS.but(backend_probability=0.08)
GREEDY = [Request([257, 40 + n, 70], max_tokens=16, logprobs=20) for n in range(2)]


@pytest.fixture
def judged(tiny):
    unit, random = tiny.typical_rounding("dlfloat16").spread, np.random.default_rng(0)

    def noisy(size, slope=1.0):
        return lambda row: slope * row + random.normal(0, size * unit, len(row))

    def verdict(
        requests=GREEDY, pick=honest.greedily, *, usual=1, size=None, slope=1, claims=NINE_BITS
    ):
        singles = [Request([257, 65, 66, n], max_tokens=1, logprobs=20) for n in range(12)]
        calibration = honest.written(tiny, singles, honest.greedily, noisy(usual))
        scenario = honest.written(tiny, requests, pick, noisy(size or usual, slope))
        return honest.verdict(
            tiny, scenario, claims=claims, calibration=calibration.but(role="calibration")
        )

    return verdict


def test_the_scale_is_the_engines_own(judged):
    for usual in (1, 2.5):
        result = judged(usual=usual)
        assert result.outcome == "passed"
        assert result.limits.noise_ratio == pytest.approx(usual, rel=0.3)
    assert honest.answers(judged(usual=0.8, size=2.5))["arithmetic"] == "fails"


@pytest.mark.parametrize(("size", "most"), [(4_000_000, 64), (32_000_000_000, 12)])
def test_rounding_passes_go_where_they_matter_and_are_cheap(judged, tiny, monkeypatch, size, most):
    asked, rounding = set(), tiny.rounding

    def counted(query, precision, passes):
        asked.add(passes)
        return rounding(query, precision, passes)

    monkeypatch.setattr(tiny, "rounding", counted)
    monkeypatch.setattr(tiny, "size", size)
    assert (judged(size=0.3).outcome, asked) == ("passed", {2})  # the calibration's
    assert (judged(size=4).outcome, asked) == ("failed", {2, 4, most})


def test_a_fault_that_is_everywhere_buys_no_tolerance(judged):
    result = judged(usual=6)
    assert (result.outcome, honest.answers(result)["noise"]) == ("failed", "fails")


def test_a_noisy_card_fails_with_the_line_that_accepts_it(judged):
    result = judged(usual=6, claims=CARD)
    assert (result.outcome, "logprob.noise" in result.codes) == ("failed", True)
    (accepted,) = tomllib.loads(result.message.splitlines()[-1])["hardware"]["cpu"][
        "override"
    ].values()
    noisy = CARD.but(**accepted)
    assert judged(usual=6, claims=noisy).outcome == "passed"
    assert judged(usual=1, size=6, claims=noisy).outcome == "failed"


def test_a_vendors_limit_is_on_the_greedy_token_where_the_format_does_not_explain_it(judged):
    strict = CARD.but(backend_probability=1e-4, tolerance=Tolerance(noise=20))
    assert judged(claims=strict).outcome == "passed"
    assert "over the vendor's" in judged(usual=10, claims=strict).message
    drawn = [request.but(temperature=1.0, logprobs=259) for request in GREEDY]
    sampled = judged(drawn, honest.at_temperature(1.0), size=3, usual=1.6, claims=strict)
    assert "over the vendor's" not in sampled.message


def test_a_slope_shows_under_the_noise(judged):
    long = [request.but(max_tokens=32) for request in GREEDY]
    answers = honest.answers(judged(long, usual=2, slope=1.015))
    assert (answers["arithmetic"], answers["slope"]) == ("holds", "fails")


def test_truncation_may_shrink_the_logits_further_than_anything_may_grow_them(judged):
    long = [Request([257, 40 + n, 70], max_tokens=40, logprobs=20) for n in range(6)]
    slopes = [
        honest.answers(judged(long, slope=s, size=0.2))["slope"] for s in (1.003, 0.997, 0.99)
    ]
    assert slopes == ["fails", "holds", "fails"]


def test_the_sampler_is_judged_by_the_engines_own_logprobs(judged):
    def penalised(penalty):
        return lambda row, said: (row - penalty * np.bincount(said, minlength=len(row))).argmax()

    requests = [r.but(frequency_penalty=-2.0, logprobs=259) for r in GREEDY]
    assert judged(requests, penalised(-2.0), usual=3).outcome == "passed"
    result = judged(requests, penalised(-1.8), usual=3)
    assert (result.findings, result.diagnosis.area) == (("token",), "sampler")


def test_draws_that_nothing_can_be_said_of_are_inconclusive(judged):
    blind = [Request([257, 40], temperature=0.3, logprobs=None)]
    assert judged(blind, honest.at_temperature(0.3), usual=3).inconclusive
    seen = [blind[0].but(logprobs=259)]
    assert judged(seen, honest.at_temperature(0.3), usual=3).outcome == "passed"


@pytest.mark.long
def test_a_route_may_turn_only_where_experts_nearly_tie(references, tiny):
    """One token is as far off as another expert would put it."""
    model = references.of("tiny-qwen3-moe", None, "decoder", False)
    request = Request(range(40, 52), max_tokens=48, logprobs=20)
    right = honest.written(model, [request], honest.greedily)
    query = Query(request=request, tokens=right[0].tokens)
    assert tiny.rounding(query, "dlfloat16", 2)[0].across_ties is None
    rounding = model.rounding(query, "dlfloat16", 64)
    by_tie = sorted(range(48), key=lambda at: rounding[at].worst_case.spread / rounding[at].spread)
    size = 2 * rounding[by_tie[-1]].worst_case.spread

    def outcome(position):
        steps, random = [*right[0].logprobs], np.random.default_rng(0)
        best, *others = steps[position].items()
        moved = {token: value - abs(random.normal(0, 2 * size)) for token, value in others}
        steps[position] = dict([best]) | moved
        singles = [Request([257, 65, 66, n], max_tokens=1, logprobs=20) for n in range(4)]
        calibration = honest.written(model, singles, honest.greedily).but(role="calibration")
        turned = honest.spoiled(right, logprobs=steps)
        result = honest.verdict(model, turned, claims=NINE_BITS, calibration=calibration)
        return honest.answers(result)["arithmetic"]

    assert size > 15 * rounding[by_tie[-1]].spread  # plain passes never turn it
    quiet = min(range(48), key=lambda at: rounding[at].worst_case.spread)
    assert (outcome(by_tie[-1]), outcome(quiet)) == ("holds", "fails")


def numbers_in(pattern, message):
    return [float(number) for number in re.search(pattern, message).groups()]


def test_a_message_says_what_its_error_is(judged):
    spread = judged(size=40).message
    said = (
        r"root mean square error of the top 20 logprob\(s\), scaled to .*, is (\S+) \(limit (\S+)\)"
    )
    error, limit = numbers_in(said, spread)
    assert error > limit
    assert "(error " not in spread
    assert re.search(
        r"mean .*error of \d+ tokens .* is the root mean square", judged(size=3).message
    )


@pytest.mark.parametrize("of_the_prompt", [False, True])
def test_the_error_of_one_logprob_is_the_difference_that_is_shown(tiny, of_the_prompt):
    """Only one logprob of twenty is wrong, so their root mean square is within its limit."""
    claims = NINE_BITS.but(capabilities=(*NINE_BITS.capabilities, Capability.PROMPT_LOGPROBS))
    right = honest.transcript(tiny, max_tokens=12, logprobs=20)
    (request,), (output,) = right.requests, right.outputs
    if of_the_prompt:
        first = honest.written(tiny, [Request([257], max_tokens=12, logprobs=20)], honest.greedily)
        request = Request([257, *first[0].tokens], max_tokens=1, logprobs=20)
        (output,) = honest.written(tiny, [request], honest.greedily).outputs
        request = request.but(prompt_logprobs=20)
        output = output.but(prompt_logprobs=[{}, *first[0].logprobs])
    judge = Judge(claims, tiny, FEATURES)
    pair = prompt_as_answer(request, output) if of_the_prompt else (request, output)
    step = max(judge.with_measured_noise(*pair).steps, key=lambda step: step.noise_factor)
    assert step.noise_factor > 1.1, "at a typical token, scaling the error would change nothing"
    tables = [dict(table) for table in pair[1].logprobs]
    tables[step.position][step.expected.top(20)[-1]] -= 1.2 * step.worst_logprob_bound
    wrong = {"prompt_logprobs": [{}, *tables]} if of_the_prompt else {"logprobs": tables}
    failure = judge.judge(Transcript(requests=[request], outputs=[output.but(**wrong)]))
    said = r"is (\S+), and the reference's is (\S+) \(error (\S+), limit (\S+)\)"
    got, expected, error, limit = numbers_in(said, failure.findings[0].message)
    assert error == pytest.approx(abs(got - expected), rel=0.01)
    assert limit == pytest.approx(step.worst_logprob_bound, rel=0.01)


def test_the_message_of_an_embedding_says_what_its_errors_are(references):
    model = references.of("tiny-embedding", None, "embedding", False)
    request = Request(model.encode("Apples"), text="Apples")
    right = model.expect([Query(request=request)])[0].vector
    output = Output(request=0, vector=[*right[:3], *right[:2:-1]])
    transcript = Transcript(requests=[request], outputs=[output])
    (finding,) = Judge(NINE_BITS, model, FEATURES).judge(transcript).findings
    (direction,) = numbers_in(r"direction by (\S+),", finding.message)
    assert direction == pytest.approx(
        math.dist(output.vector, right) / math.hypot(*right), rel=0.01
    )
    assert "over all 128 numbers: the distance between the two unit vectors" in finding.message
