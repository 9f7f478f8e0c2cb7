"""What a run could not see makes it exit with 5, unless that was declared."""

import pytest

from tests import honest
from vllm_spyre_tests import Capability, Request, Tolerance
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge import Judge, verdict_of
from vllm_spyre_tests._report import Tally

_CACHES = honest.FLOAT32.but(capabilities=(Capability.RAW_LOGPROBS, Capability.PREFIX_CACHING))


def blind_spots(reference, *recordings, whole=None):
    tally = Tally()
    tally.whole = {"eager": whole} if whole else {}
    for recording in recordings:
        tally.add(
            recording, verdict_of(recording, Judge(recording.claims, reference, FEATURES), FEATURES)
        )
    return tally.blind_spots


def test_a_feature_that_never_takes_effect_is_one_only_in_a_whole_run(tiny):
    right = honest.transcript(tiny)
    about_the_cache = {"claims": _CACHES, "needs": [Capability.PREFIX_CACHING]}
    missed = honest.case(tiny, right, inconclusive="no hit", **about_the_cache)
    hit = honest.case(tiny, honest.spoiled(right, cached_tokens=1), **about_the_cache)
    (line,) = blind_spots(tiny, missed, whole="named")
    assert "prefix_caching is claimed" in line
    assert blind_spots(tiny, missed) == blind_spots(tiny, missed, hit, whole="named") == []


def test_a_users_claim_must_be_seen_in_a_default_run(tiny):
    claims = honest.FLOAT32.but(support={"features": {"preemption": "works", "ray": "works"}})
    plain = honest.case(tiny, honest.transcript(tiny), claims=claims)
    assert [line.split()[2] for line in blind_spots(tiny, plain, whole="default")] == ["preemption"]
    assert blind_spots(tiny, plain, whole="named") == []


def test_limits_that_would_hide_a_gross_fault_are_no_pass(tiny):
    lax = honest.FLOAT32.but(dtype="bfloat16", tolerance=Tolerance(noise=100))
    right = honest.written(tiny, [Request([1, 2], logprobs=20)], honest.greedily)
    result = honest.verdict(tiny, right, claims=lax)
    assert (result.inconclusive, result.unreadable) == (True, ("arithmetic",))
    assert honest.verdict(tiny, right, claims=lax.but(tolerance=Tolerance())).outcome == "passed"


@pytest.mark.long
def test_a_run_is_whole_until_an_option_leaves_a_test_out(warm):
    engine = ("check", "--model", "tiny-llama", "--mode", "static", "--setup-plan", "-n2")
    assert warm(*engine).manifest["whole"] == {"eager": "named"}
    assert warm(*engine, "-m", "cpu").manifest["whole"] == {"eager": "named"}
    assert "whole" not in warm(*engine, "-k", "not test_one_request").manifest
