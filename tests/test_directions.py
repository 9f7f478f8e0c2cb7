"""Faults beneath the noise are seen, and located, from logprobs alone."""

import re

import numpy as np
import pytest

from faultbank.planting import bank, copy_plugin, planted
from tests import honest
from tests.manual import assert_shown
from vllm_spyre_tests import Output, Request, Transcript
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge import (
    ErrorPool,
    Judge,
    Table,
    best_explanations,
    describe_explanation,
    estimates,
    verdict_of,
)
from vllm_spyre_tests._records import Location, Query

NINE_BITS = honest.FLOAT32.but(dtype="float16", precision="dlfloat16")
MLP, SCORES = "model.layers.{}.mlp", "model.layers.{}.self_attn.k_proj"


def noisy(reference, scales, first, count, tokens=1, role="scenario"):
    """Greedy answers with the noise of 9 bits, from a model in which these modules are scaled."""
    directions = [d for d in reference.directions if d.module in scales and d.head is None]
    noise, random = reference.typical_rounding("dlfloat16").spread, np.random.default_rng(first)
    requests = [
        Request([257, 40 + n % 200, 33 + n // 200, 70 + n % 7], max_tokens=tokens, logprobs=20)
        for n in range(first, first + count)
    ]
    outputs = []
    for index, request in enumerate(requests):
        right = reference.greedy(request)
        request = requests[index] = request.but(max_tokens=len(right.tokens))  # it may reach EOS
        ids = [list(step) for step in right.logprobs]
        values = np.array([list(step.values()) for step in right.logprobs])
        errors = random.normal(0, noise, values.shape)
        effects = reference.effects(
            [Query(request=request, tokens=right.tokens)], [ids], directions
        )
        for direction, (effect,) in zip(directions, effects, strict=True):
            errors += scales[direction.module] * np.reshape(effect, values.shape)
        values += errors - np.average(errors, 1, np.exp(values), keepdims=True)
        values[:, 0] = values.max(1)
        steps = [dict(zip(*pair, strict=True)) for pair in zip(ids, values.tolist(), strict=True)]
        text = right.text.rstrip("\ufffd")
        outputs.append(right.but(request=index, logprobs=steps, text=text, finish_reason="length"))
    return Transcript(requests=requests, outputs=outputs, role=role)


def verdicts(reference, scales, tests=1):
    """Of so many tests on one engine."""
    pool, calibration = ErrorPool(), noisy(reference, scales, 0, 24, role="calibration")
    for number in range(tests):
        scenario = noisy(reference, scales, 100 + 4 * number, 4, tokens=8)
        case = honest.case(reference, scenario, claims=NINE_BITS, calibration=calibration)
        yield verdict_of(
            case.but(id=f"test_{number}[x]"), Judge(NINE_BITS, reference, FEATURES, pool), FEATURES
        )


@pytest.mark.parametrize(
    ("module", "scale", "location", "words"),
    [
        (MLP.format(1), -0.015, (1, "mlp"), r"layer 1's MLP acts as if it were 1\.\d% too small"),
        (SCORES.format(1), 0.025, (1, "attention"), r"`q_proj` or `k_proj` in layer 1's .* large"),
        (MLP.format("*"), 0.018, None, "every layer's MLP acts as if"),
    ],
)
def test_a_fault_within_the_noise_is_told_with_its_part(tiny, module, scale, location, words):
    told = [v for v in verdicts(tiny, {module: scale}, tests=5) if v.outcome == "failed"]
    assert {code for verdict in told for code in verdict.codes} == {"logprob.direction"}
    wanted = location and Location(layer=location[0], part=location[1], position=None)
    assert told[-1].location == wanted
    assert {verdict.location for verdict in told} <= {None, wanted}
    assert re.search(words, told[-1].message)


@pytest.mark.parametrize("scales", [{}, {SCORES.format("*"): -0.003, "lm_head": -0.003}])
def test_noise_and_truncation_are_no_fault(tiny, scales):
    results = list(verdicts(tiny, scales, tests=8))
    assert {(v.outcome, honest.answers(v)["directions"]) for v in results} == {("passed", "holds")}
    assert 0.002 < results[-1].smallest_fault < results[0].smallest_fault < 0.05


def test_the_tests_of_an_engine_are_pooled(tiny):
    first, *later = verdicts(tiny, {MLP.format(1): -0.007}, tests=12)
    told = next(verdict for verdict in later if verdict.outcome == "failed")
    assert (first.outcome, " tests, " in told.message) == ("passed", True)


def test_faults_in_two_parts_are_not_blamed_on_the_norms_before_them(tiny):
    (told,) = verdicts(tiny, {SCORES.format(1): 0.03, MLP.format(1): -0.021})
    assert (told.outcome, told.location) == ("failed", None)
    assert "so none is named" in told.message


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "kind"),
    [
        *((name, "decoder") for name in ("tiny-gpt-bigcode", "tiny-mixtral", "tiny-mistral3")),
        ("tiny-embedding", "embedding"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "scoring"),
    ],
)
def test_one_backward_pass_gives_what_a_pass_for_each_direction_does(references, model, kind):
    reference = references.of(model, None, kind, False)
    pair = "a ferry" if kind == "scoring" else None
    query, ids = Query(request=Request([1], text="When does it leave?", text_pair=pair)), None
    if kind == "decoder":
        query, ids = Query(request=Request([5, 6, 7]), tokens=[8, 9]), [[1, 2, 3], [4, 5, 6]]
    effects = np.array(reference.effects([query], [ids], reference.directions))[:, 0]
    errors = np.random.default_rng(0).normal(size=effects.shape[1])
    (products,) = reference.project(query, ids, [errors.reshape(len(ids or [0]), -1).tolist()])
    assert products == pytest.approx(effects @ errors, abs=0.02 * np.abs(products).max())
    places = {direction.place for direction in reference.directions}
    assert {"layer 0's attention", "layer 1's MLP", "every layer's MLP"} <= places


def test_a_pooled_result_in_float32_is_located(references):
    model = references.of("tiny-embedding", None, "embedding", False)
    requests = [Request(model.encode(t), text=t) for t in (f"Ferry number {n}" for n in range(12))]
    queries = [Query(request=request) for request in requests]
    faulty = [d for d in model.directions if d.module == "encoder.layer.1.output.dense"]
    (effects,) = model.effects(queries, [None] * len(queries), faulty)
    pairs = enumerate(zip(model.expect(queries), effects, strict=True))
    outputs = [Output(request=n, vector=e.vector + 0.1 * np.array(d)) for n, (e, d) in pairs]
    result = honest.verdict(model, Transcript(requests=requests, outputs=outputs))
    assert (result.codes, str(result.location)) == (("vector.value",), "layer 1, mlp")


@pytest.mark.long
def test_a_recorded_run_on_the_card_path_is_located_by_judge(kit):
    plugin = copy_plugin(kit.folder / "plugin")
    engine = ("--backend", "rehearsal", "--model", "tiny-llama", "--mode", "prefix", "-m", "basic")
    with planted(bank()["small-steep-sigmoid"], plugin):
        assert kit("check", *engine, "--record-only", PYTHONPATH=str(plugin.parent)).code == 0
    judged = kit("judge", "report", report="judged")
    assert_shown("how-to/failure.md", 2, judged.output)
    assert_shown("verdict.md", 0, judged.output)
    case = judged.case("test_natural_prompts")
    assert (case["codes"], case["limits"]["noise_ratio"] < 2.2) == (["logprob.direction"], True)
    assert case["location"] == {"layer": 1, "part": "mlp", "position": None}


def test_layers_that_fit_alike_are_listed_and_none_is_named(tiny):
    twins = [d for d in tiny.directions if d.module in (MLP.format(0), MLP.format(1))]
    random = np.random.default_rng(0)
    effect, noise, *own = random.normal(size=(4, 400))
    table = Table(twins, effect + noise, effect + 0.02 * np.array(own), *[np.arange(400) // 10] * 2)
    estimate = estimates(table, lambda *_: 0.01)[-1]
    text, location = describe_explanation(estimate, best_explanations(table), table)
    assert (location, "The evidence also fits layer" in text) == (None, True)


def test_a_few_long_requests_do_not_hide_what_all_agree_on(tiny):
    scales = {MLP.format(1): -0.012}
    calibration = noisy(tiny, scales, 0, 24, role="calibration")
    scenario = noisy(tiny, scales, 100, 2, tokens=100)
    case = honest.case(tiny, scenario, claims=NINE_BITS, calibration=calibration)
    assert (
        str(verdict_of(case, Judge(NINE_BITS, tiny, FEATURES, ErrorPool()), FEATURES).location)
        == "layer 1, mlp"
    )


@pytest.mark.long
def test_a_result_from_the_wrong_row_is_not_blamed_on_a_layer(run, plugin):
    model = ("--model", "ibm-granite/granite-embedding-30m-english", "-k", "test_natural_texts")
    with planted(bank()["pooling-padding"], plugin):
        (case,) = run("check", *model, "-n0").report["cases"]
    assert (case["outcome"], case["location"]) == ("failed", None)
