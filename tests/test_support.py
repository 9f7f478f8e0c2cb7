"""What the support matrix makes of verdicts, and what it does with claims."""

import json

import pytest

from tests import honest
from tests.kit import ONE_ENGINE
from vllm_spyre_tests import Support, UsageError
from vllm_spyre_tests._base import validate
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge import Judge, verdict_of
from vllm_spyre_tests._report import Tally, support_files


@pytest.fixture
def measured(tiny):
    def tally_of(*recordings):
        tally = Tally()
        for number, recording in enumerate(recordings):
            recording = recording.but(id=f"test_{number}[x]", mode="prefix")
            tally.add(
                recording, verdict_of(recording, Judge(recording.claims, tiny, FEATURES), FEATURES)
            )
        return tally

    return tally_of


def states(tally):
    (matrix,) = tally.support.values()
    cells = {name: cell for table in matrix.tables().values() for name, cell in table.items()}
    return {name: cell.state for name, cell in cells.items() if cell.state != "not tested"}


PLAIN = {"generation": "works", "logprobs": "works", "llama": "works"}


def test_a_mode_counts_only_where_it_took_effect(tiny, measured):
    right = honest.transcript(tiny)
    assert states(measured(honest.case(tiny, right))) == PLAIN
    hit = states(measured(honest.case(tiny, honest.spoiled(right, cached_tokens=4))))
    assert hit == PLAIN | {"prefix_caching": "works", "logprobs+prefix_caching": "works"}


def test_a_fault_is_put_down_to_its_own_feature(tiny, measured):
    right = honest.transcript(tiny)
    deaf = honest.asking(right, logit_bias={right[0].tokens[0]: -100})
    tally = measured(honest.case(tiny, right), honest.case(tiny, deaf))
    assert states(tally) == PLAIN | {"logit_bias": "fails"}
    assert "| logit_bias | fails | fails in 1 (test_1) |" in support_files.as_markdown(tally, True)


def test_with_no_pass_to_tell_by_all_of_a_wrong_request_fails(tiny, measured):
    wrong = honest.shifted(honest.transcript(tiny), -0.1)
    assert states(measured(honest.case(tiny, wrong))) == dict.fromkeys(PLAIN, "fails")


def test_what_was_not_compared_is_not_tested(tiny, measured):
    right, blind = honest.transcript(tiny), honest.FLOAT32.but(liveness_only=True)
    unseen = [honest.case(tiny, right, claims=blind), honest.case(tiny, right, inconclusive="no")]
    assert states(measured(*unseen)) == {}


def test_refused_and_ignored(tiny, measured):
    asking = honest.asking(honest.transcript(tiny), prompt_logprobs=1)
    refusal = honest.spoiled(asking, refusal="ValueError: no", tokens=(), logprobs=None)
    assert states(measured(honest.case(tiny, asking))) == {"prompt_logprobs": "ignored"}
    assert states(measured(honest.case(tiny, refusal))) == {"prompt_logprobs": "refused"}
    no_start = honest.case(tiny, skipped="eager refuses lora", refused="lora")
    no_model = honest.case(tiny, skipped="no llama", skip_cause="unsupported architecture")
    assert states(measured(no_start, no_model)) == {"lora": "refused", "llama": "refused"}


def test_only_what_was_measured_contradicts_a_claim(tiny, measured):
    support = Support(
        features={"logprobs": "works", "lora": "works"}, architectures={"llama": "refused"}
    )
    claims = honest.FLOAT32.but(support=support)
    tally = measured(honest.case(tiny, honest.transcript(tiny), claims=claims))
    assert tally.has_failed
    assert tally.contradictions == [
        "on eager, llama is claimed as 'refused', and test_0[x] shows 'works'"
    ]


@pytest.mark.parametrize(
    ("claims", "words"),
    [
        ({"loras": "works"}, "unknown feature 'loras'.*'lora'"),
        ({"lora": "yes"}, "unknown value 'yes'"),
        ({"lora+lora": "works"}, "neither one feature nor a pair"),
    ],
)
def test_a_mistyped_claim_is_refused(claims, words):
    with pytest.raises(UsageError, match=words):
        validate(Support, {"features": claims}, "file")


def test_a_models_own_words_stay_text(tiny, measured):
    odd = tiny.weights.but(architecture="a|b <script> [x](y) _z_")
    recording = honest.case(tiny, honest.transcript(tiny)).but(weights=odd)
    page = support_files.as_markdown(measured(recording), complete=False)
    assert "| a&#124;b &#60;script&#62; &#91;x&#93;(y) &#95;z&#95; | works |" in page
    assert "This is not a whole run" in page


def test_a_claim_fails_a_run_that_writes_no_report(warm):
    options = ("check", *ONE_ENGINE, "-k", "given_or_refused")
    result = warm(*options)
    (matrix,) = json.loads((result.folder / "support.json").read_text())["matrices"]
    assert (result.code, matrix["features"]["prompt_logprobs"]["state"]) == (0, "refused")
    warm.write("vllm-spyre-tests.toml", 'claims.features.prompt_logprobs = "works"')
    result = warm(*options, report=None)
    assert result.code == 1
    assert "CLAIM CONTRADICTED: on eager, prompt_logprobs" in result.output
