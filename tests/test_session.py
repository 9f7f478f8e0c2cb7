"""What the session, the declared checks and the feature modules offer to whoever extends the kit."""

from unittest import mock

import psutil
import pytest

from tests import honest
from tests.kit import HEADER, ONE_ENGINE
from vllm_spyre_tests import Request, Result, UsageError, check
from vllm_spyre_tests._base import EngineOptions
from vllm_spyre_tests._config import Options, Settings
from vllm_spyre_tests._judge import DECLARED, registry
from vllm_spyre_tests._plan import with_options
from vllm_spyre_tests._session import Session


def test_an_engine_runs_until_it_dies_or_another_is_needed(services, tmp_path):
    options = Options(model=["tiny-llama"], mode=["continuous"], backend=["eager"])
    session = Session(Settings(options, tmp_path), services)
    spec, engines = session.specs[0], session.engines
    try:
        first = engines.start(spec).child
        assert not engines.run(spec, [Request([5])]).crash
        assert engines.start(spec).child is first

        psutil.Process(first.pid).kill()
        assert engines.run(spec, [Request([5])]).crash
        assert not engines.run(spec, [Request([5])]).crash

        second = engines.start(spec).child
        engines.start(with_options(spec, EngineOptions(shapes={"slots": 2})))
        assert not psutil.pid_exists(second.pid)
    finally:
        engines.stop()


_ENDINGS = """
def test_arose(engine, prompts):
    engine.inconclusive("it did not", unless=engine.verify([Request([5])])[0].tokens)

def test_did_not_arise(engine, prompts):
    engine.inconclusive("no batch", unless=engine.run([Request([5])]).largest_batch > 1)

def test_with_types_of_its_own(engine, prompts):
    class Mine(Request):
        pass

    class Text(str):
        pass

    engine.verify([Mine(prompts.encode(Text(f"Never cached: {id(engine)}")))])

def test_too_few_slots(engine):
    engine.need_slots(engine.slots + 1)

def test_no_room(engine):
    engine.need_room(engine.shapes.context, 1)

@pytest.fixture
def gives_up(engine):
    engine.inconclusive("said in a fixture")

def test_fixture_gives_up(gives_up):
    pass

@pytest.fixture
def wrong_then_skips(engine, prompts):
    engine.run([Request([5, 6], text="other ids")])
    engine.need_slots(1000)

def test_wrong_in_a_fixture(wrong_then_skips):
    pass
"""


def test_how_a_test_can_end(warm):
    result = warm("check", *ONE_ENGINE, warm.write("test_it.py", HEADER + _ENDINGS))
    assert [(case["outcome"], case["reason"]) for case in result.report["cases"]] == [
        ("passed", ""),
        ("skipped", "no batch"),
        ("passed", ""),
        ("skipped", ""),
        ("skipped", ""),
        ("skipped", "said in a fixture"),
        ("failed", ""),
    ]
    assert result.case("wrong_in_a_fixture")["codes"] == ["prompt"]


@pytest.fixture
def declare():
    registry.added()

    def declared(function, **declaration):
        check(**declaration)(function)
        return honest.FLOAT32.but(checks={function.__name__: "tests"})

    with mock.patch.dict(DECLARED):
        yield declared


def test_an_added_check_applies_only_to_what_was_recorded_with_it(tiny, declare):
    def never(evidence):
        result = Result(tokens=1)
        result.fail(evidence.transcript[0], "mine.never", "wrong", position=2)
        return result

    claims, right = declare(never, codes=["mine.never"], area="sampler"), honest.transcript(tiny)
    verdict = honest.verdict(tiny, right, claims=claims)
    assert (verdict.findings, verdict.diagnosis.area) == (("mine",), "sampler")
    assert honest.verdict(tiny, right).outcome == "passed"


def test_a_check_cannot_tell_without_what_it_needs(tiny, declare):
    def blind(evidence):
        return Result(tokens=1)

    claims = declare(blind, needs=["cache_hits"])
    unread = honest.transcript(tiny).but(unreadable={"cache_hits": "it is not told"})
    assert honest.verdict(tiny, unread, claims=claims).reason == "it is not told"


def raises(evidence):
    return 1 / 0


def undeclared(evidence):
    (result := Result()).fail(None, "other", "wrong")
    return result


@pytest.mark.parametrize(("function", "cause"), [(raises, "ZeroDivision"), (undeclared, "'other'")])
def test_a_broken_check_fails_under_its_own_name(tiny, declare, function, cause):
    verdict = honest.verdict(tiny, honest.transcript(tiny), claims=declare(function, codes=["a"]))
    assert (verdict.outcome, verdict.codes) == ("failed", ("error",))
    assert f"the check {function.__name__!r}" in verdict.message
    assert cause in verdict.message


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [({"needs": ["steps"]}, "observer"), ({"area": "cache"}, "area"), ({"codes": "a"}, "lists")],
)
def test_a_wrong_declaration_is_refused(declare, declaration, cause):
    with pytest.raises(UsageError, match=cause):
        declare(raises, **declaration)


def test_a_check_cannot_take_the_name_of_another(declare):
    def pick(evidence):
        return None

    with pytest.raises(UsageError, match="declared in both"):
        declare(pick)


def test_a_truncated_prompt_is_what_the_model_must_see():
    request = Request(range(10), truncate_prompt_tokens=3)
    assert (request.prompt, request.cut_off) == ((7, 8, 9), tuple(range(7)))
    assert request.but(truncate_prompt_tokens=20).prompt == tuple(range(10))
    assert request.without("truncate_prompt_tokens").compact() == {"prompt": [7, 8, 9]}
    assert Request.model_validate(request.compact()).compact() == request.compact()
    with pytest.raises(ValueError, match="must be the ids that"):
        request.but(text="0123456789")


@pytest.mark.parametrize("stop", ["stop", "stop_token_ids"])
@pytest.mark.parametrize(("asked", "kept"), [(True, True), (True, False), (False, True)])
def test_a_stop_is_in_the_text_only_if_that_was_asked(tiny, stop, asked, kept):
    tokens = tiny.encode("abc", special=False)
    request = Request([5], max_tokens=3, logprobs=None, include_stop_str_in_output=asked)
    request = request.but(**{stop: ["c"] if stop == "stop" else tokens[-1:]})
    written = honest.written(tiny, [request], lambda _, so_far: tokens[len(so_far)])
    ended = honest.spoiled(written, text="abc" if kept else "ab", finish_reason="stop")
    assert honest.answers(honest.verdict(tiny, ended))["text"] == (
        "holds" if asked == kept else "fails"
    )
