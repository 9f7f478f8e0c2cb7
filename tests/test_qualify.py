"""`qualify` on real engines, and its figures on answers that are wrong by a known amount."""

import json
import re
import shutil

import numpy as np
import pytest

from benchmarks.qualifying import FOUR_BITS
from faultbank.planting import planted
from tests import honest
from tests.manual import assert_shown
from tests.test_page import HOSTILE, in_browser
from vllm_spyre_tests import Request
from vllm_spyre_tests._records import Measurement, Query, ReleaseLimits, Sample
from vllm_spyre_tests._report import Comparison, ReportFolder, Tally, html, stored

QUALITY = ("top_token_agreement", "kl_mean", "kl_p99", "perplexity_ratio")
TINY = ("qualify", "--model", "tiny-llama")


@pytest.mark.long
def test_a_right_engine_passes_and_one_with_4_bits_fails(run, plugin):
    right = run(*TINY, report="right")
    assert (right.code, right.report["verdict"]) == (0, "pass")
    (quality,) = right.report["quality"]
    assert all(quality[n]["low"] <= quality[n]["value"] <= quality[n]["high"] for n in QUALITY)
    assert {*quality["by_kind"]} == {"prose", "code", "chat", "numbers", "other languages"}
    assert quality["changed_by_neighbours"]["high"] < 0.5 > quality["changed_by_cache_hit"]["high"]
    assert [entry["load"] for entry in right.report["speed"]] == [1, 2, 4]
    timed = [case for case in right.report["cases"] if "-speed" in case["id"]]
    assert {(case["outcome"], case["tokens_checked"]) for case in timed} == {("passed", 7 * 24)}
    seen = in_browser((right.folder / "report.html").read_text(), run.folder)
    assert (seen["title"].split()[0], seen["overflows"]) == ("Pass", False)
    assert seen["dots"] == 5 + len(quality["by_position"]) + 3 * 3

    with planted(FOUR_BITS, plugin):
        wrong = run(*TINY, report="wrong")
    assert (wrong.code, wrong.report["verdict"]) == (1, "fail")
    assert any("KL divergence, mean" in reason for reason in wrong.report["quality"][0]["reasons"])
    assert "round(s) of requests failed with [logprob]" in wrong.output
    assert "replay --diagnose" in wrong.output
    told = run("compare", "right", "wrong", report=None)
    assert re.search(r"^quality +1 +1 ", told.output, re.MULTILINE)
    assert told.code == 1
    assert "worse quality" in told.output.splitlines()[0]


@pytest.mark.long
def test_on_the_card_path_the_cost_of_the_format_stands_beside_each_figure(kit):
    result = kit(*TINY, "--backend", "rehearsal")
    assert (result.code, result.report["verdict"]) == (0, "pass")
    assert_shown("how-to/qualify.md", 0, result.output)


@pytest.mark.long
def test_a_recorded_server_is_judged_later_and_too_little_cannot_tell(warm):
    warm.write("own.txt", "The ferry left at\nTwo and two make\n")
    options = ("--server", "--prompts", "own.txt", "--record-only", "--minutes", "0.001")
    recorded = warm(*TINY, *options)
    assert (recorded.code, recorded.report["verdict"], recorded.report["quality"]) == (0, None, [])
    judged = warm("judge", "report", report="judged")
    assert (judged.code, judged.report["verdict"]) == (5, "cannot tell")
    assert [*judged.report["quality"][0]["by_kind"]] == ["your prompts"]


@pytest.mark.long
@pytest.mark.parametrize("kind", ["embedding", "scoring"])
def test_a_pooling_model_has_figures_of_its_own(warm, kind):
    warm.write("vllm-spyre-tests.toml", "[qualify]\ntokens_per_second = 1e12\n")
    result = warm("qualify", "--model", f"tiny-narrow-{kind}", "--minutes", "0.2")
    (quality,) = result.report["quality"]
    assert quality["ranking_agreement"]["value"] > 0.95
    assert ("cosine" in quality) == (kind == "embedding")
    assert result.report["speed"][0]["tokens_per_second"]["value"] > 0
    assert result.code in (1, 5)  # The limit is out of reach, however few rounds there were.


def test_what_was_not_measured_or_is_lost_is_no_pass(warm):
    recorded = warm(*TINY, "--dtype", "float32,float16", "--record-only", "--minutes", "0.001")
    assert (recorded.code, "NOT MEASURED: " in recorded.output) == (5, True)
    judged = warm("judge", "report", report="judged")
    assert "does not compute in float16" in judged.output
    assert (judged.code, judged.report["verdict"]) == (5, "cannot tell")


def test_a_model_must_be_named(kit):
    result = kit("qualify")
    assert (result.code, "needs --model" in result.output) == (4, True)


def tally_of(tiny, transcript, measurement, **fields):
    tally, fields = Tally(), fields | {"measurement": measurement}
    tally.add(honest.case(tiny, transcript, **fields), honest.verdict(tiny, transcript, **fields))
    return tally


def test_the_figures_are_those_of_a_direct_computation(tiny, tmp_path):
    size = tiny.vocabulary.size
    bias = np.random.default_rng(0).normal(0, 0.4, size)
    requests = [Request(tiny.encode(text), max_tokens=4, logprobs=size) for text in "abcdefgh"]
    transcript = honest.written(tiny, requests, honest.greedily, lambda row: row + bias)
    divergences, agreements, surprises = [], [], []
    for request, output in zip(requests, transcript.outputs, strict=True):
        query = Query(request=Request(request.prompt, temperature=1), tokens=output.tokens)
        for at, step in enumerate(tiny.expect([query])[0].tokens):
            p, q = (
                np.array([t[n] for n in range(size)]) for t in (step.logprobs, output.logprobs[at])
            )
            divergences.append(np.exp(p) @ (p - q))
            agreements.append(p.argmax() == q.argmax())
            surprises += [p[65] - q[65]] * (at == 0)

    def figures(listed):
        tables = [[dict([*t.items()][:listed]) for t in o.logprobs] for o in transcript.outputs]
        cut = transcript.but(
            requests=[request.but(logprobs=listed) for request in requests],
            outputs=[o.but(logprobs=t) for o, t in zip(transcript.outputs, tables, strict=True)],
        )
        measurement = Measurement(subject="quality", kinds=[HOSTILE] * 8, next_tokens=[65] * 8)
        tally = tally_of(tiny, cut, measurement)
        (engine,) = tally.qualifications.values()
        return tally, {n: e["value"] for n, e in engine.quality_as_json().items() if n in QUALITY}

    assert figures(size)[1] == pytest.approx(
        {
            "top_token_agreement": np.mean(agreements),
            "kl_mean": np.mean(divergences),
            "kl_p99": max(divergences),
            "perplexity_ratio": np.exp(np.mean(surprises)),
        },
        rel=1e-3,
    )
    tally, of_the_top = figures(20)
    assert 0.5 * np.mean(divergences) < of_the_top["kl_mean"] < np.mean(divergences)
    seen = in_browser(html.page(tally, complete=True), tmp_path)
    assert (seen["title"].split()[0], seen["injected"], seen["shown"]) == ("Fail", 0, True)


@pytest.mark.parametrize(
    ("change", "decision"),
    [
        ({}, "pass"),
        ({"outcome": "known_failure", "findings": ["metrics"]}, "pass"),
        ({"outcome": "known_failure", "findings": ["logprob"]}, "fail"),
        ({"outcome": "failed", "findings": ["error"]}, "cannot tell"),
        ({"outcome": "skipped", "inconclusive": True}, "cannot tell"),
        ({"id": "again"}, "cannot tell"),
    ],
)
def test_good_figures_pass_only_if_every_round_was_right_and_new(tiny, change, decision):
    measurement, tally = Measurement(subject="quality"), Tally()
    samples = [Sample(values={"agreement": [1.0]})] * 16
    for number in range(4):
        name = change.get("id", f"round{number}")
        case = honest.case(tiny, honest.transcript(tiny), id=name, measurement=measurement)
        verdict = honest.verdict(tiny, honest.transcript(tiny)).but(samples=samples)
        tally.add(case, verdict.but(**change) if number == 3 else verdict)
    assert tally.release_verdict == decision


@pytest.mark.parametrize("claimed", [False, True])
def test_a_changed_answer_fails_only_where_invariance_is_claimed(tiny, claimed):
    first = honest.transcript(tiny)
    other = first[0].but(request=1, tokens=(*first[0].tokens[:-1], 0))
    twice = first.but(requests=first.requests * 2, outputs=[first[0], other])
    limits = ReleaseLimits(batch_invariant=claimed)
    measurement = Measurement(subject="invariance", kinds=["", "cache"], limits=limits)
    tally, verdict = Tally(), honest.verdict(tiny, twice, measurement=measurement)
    tally.add(
        honest.case(tiny, twice, measurement=measurement),
        verdict.but(outcome="passed", findings=()),
    )
    (engine,) = tally.qualifications.values()
    assert engine.quality_as_json()["changed_by_cache_hit"]["value"] == 1
    assert (engine.verdict()[0] == "fail") == claimed


@pytest.mark.parametrize(
    ("slower", "spread", "other", "headline", "words"),
    [
        (1.25, 0.02, {}, "worse", "slower ("),
        (0.8, 0.02, {}, "better", "faster ("),
        (1.15, 0.01, {}, "identical", "no change of speed shows"),
        (1.25, 0.5, {}, "identical", "no change of speed shows"),
        (1.25, 0.02, {"yardstick_seconds": 1.15}, "identical", "no change of speed shows"),
        (1.25, 0.02, {"yardstick_seconds": 1.3}, "identical", "much busier"),
        (2, 0.02, {"machine": "another"}, "identical", "speed is not compared"),
    ],
)
def test_slower_is_said_only_where_the_spread_allows(
    tiny, tmp_path, slower, spread, other, headline, words
):
    def run(name, factor, rounds, **fields):
        folder, tally = ReportFolder(tmp_path / name), Tally()
        measurement = Measurement(**{"subject": "speed", "yardstick_seconds": 1.0} | fields)
        for number, share in enumerate(np.linspace(1 - spread, 1 + spread, rounds)):
            seconds = [factor * share * step for step in range(1, 9)]
            timed = honest.spoiled(honest.transcript(tiny), seconds=seconds)
            given = {"id": f"qualify[x-speed{number}]", "measurement": measurement}
            folder.save(case := honest.case(tiny, timed, **given))
            tally.add(case, honest.verdict(tiny, timed, **given))
        folder.finish(tally, complete=True)
        return stored.read(folder.path)

    comparison = Comparison(run("before", 1, 12), run("after", slower, 9, **other))
    assert comparison.headline == headline
    assert words in " ".join([comparison.story, *comparison.remarks()])
    damaged = shutil.copytree(tmp_path / "after", tmp_path / "damaged") / "report.json"
    damaged.write_text(json.dumps(json.loads(damaged.read_text()) | {"speed": [{"load": 1}]}))
    with pytest.raises(Exception, match=r"speed\[0\]"):
        stored.read(damaged.parent)
