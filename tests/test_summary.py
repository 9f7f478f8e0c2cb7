"""What the end of a run says, and how briefly."""

import itertools
import re

import pytest

from faultbank.planting import bank, planted
from tests import honest
from tests.kit import OFFLINE, ONE_ENGINE, Terminal
from vllm_spyre_tests._records import Crash
from vllm_spyre_tests._report import Tally, text


def tally_of(tiny, *cases):
    tally = Tally()
    for number, (transcripts, fields) in enumerate(cases):
        fields = {"id": f"test_{number}"} | fields
        case = honest.case(tiny, *transcripts, **fields)
        tally.add(case, honest.verdict(tiny, *transcripts, **fields))
    return tally


@pytest.mark.long
def test_a_terminal_gets_one_live_line_and_a_green_run_fits_its_screen(warm):
    warm.env |= {"TERM": "xterm", "COLUMNS": "120"}
    selection = ("--model", "tiny-llama", "--mode", "static,prefix", "-k", "test_batches")
    terminal = Terminal(warm, "check", *selection, *OFFLINE)
    assert terminal.finish() == 0
    assert re.search(r"\d+/\d+ tests, about \d+:\d\d left", terminal.screen)
    assert terminal.screen.count("\n") <= 24


def test_failures_of_one_cause_are_told_once(run, plugin):
    selection = "natural or one_request or full_batch or identical_requests or one_and_two"
    with planted(bank()["decode-position"], plugin):
        result = run("check", *ONE_ENGINE, *OFFLINE, "-k", selection, "--junitxml=junit.xml")
    assert result.output.count("diagnosis: model arithmetic") <= 2  # and pytest's line under CI
    assert "_ test_natural_prompts[" in result.output, "it is the one that was looked into"
    assert "_ test_one_request[" not in result.output
    assert "5 tests failed in this way" in result.output
    assert "5 failed" in result.output.splitlines()[-1]
    assert (run.folder / "junit.xml").read_text().count("<failure") == 5
    assert run("judge", result.folder, report=None).output.count("diagnosis:") == 1


@pytest.mark.long
def test_a_failed_start_prints_once(warm):
    entry = '{ id = "tiny-llama", engine_args.worker_cls = "absent.Worker" }'
    warm.write("vllm-spyre-tests.toml", f"models = [{entry}]")
    result = warm("check", "--mode", "static,continuous", "-k", "test_batches", *OFFLINE)
    assert result.report["summary"]["failed"] > 20
    assert result.output.count(" vLLM log ") == 1
    assert len(result.output.splitlines()) < 70
    assert "NOTHING WAS CHECKED" not in result.output
    assert "failed, and no test got a whole answer to check" in result.output


def test_other_causes_stay_apart_and_the_smallest_comes_first(tiny):
    def picks_wrongly(**settings):
        right = honest.transcript(tiny, max_tokens=3)
        return honest.asking(right, logit_bias={7: 100}, **settings)

    def crash(cause):
        return honest.transcript(tiny).but(crash=Crash(kind="crash", cause=cause))

    transcripts = [
        honest.shifted(honest.transcript(tiny, max_tokens=12), -1),
        honest.shifted(honest.transcript(tiny, max_tokens=2), -1),
        picks_wrongly(presence_penalty=0.1),
        picks_wrongly(),
        honest.asking(honest.transcript(tiny, max_tokens=4), allowed_token_ids=[7]),
        crash("IndexError: 3 is beyond 2"),
        crash("IndexError: 7 is beyond 4"),
        crash("KeyError: 'a'"),
    ]
    causes = tally_of(tiny, *(([t], {}) for t in transcripts)).causes.smallest_first()
    assert [(cause.shown.id[-1], len(cause.ids)) for cause in causes] == [
        ("1", 2),
        ("3", 2),
        ("4", 1),
        ("5", 2),
        ("7", 1),
    ]


def test_a_large_run_fits_a_screen_and_hides_no_warning(tiny):
    right, live = honest.transcript(tiny), honest.FLOAT32.but(liveness_only=True)
    engines = list(itertools.product(["static", "continuous", "chunked", "prefix"], "abcdefghij"))
    tally = tally_of(
        tiny,
        *(([right], {"mode": mode, "model": model}) for mode, model in engines),
        *(([], {"model": f"idle-{n}", "skipped": f"reason {n}"}) for n in range(18)),
        ([right], {"model": "live", "claims": live}),
        ([honest.shifted(right, -1)], {"model": "broken"}),
    )
    brief = text.terminal(tally)
    assert len(brief.splitlines()) < 12
    assert max(map(len, brief.splitlines())) <= 120
    assert all(words in brief for words in ("NOT COMPARED", "broken", "18 more engine(s) skipped"))
    assert len(text.terminal(tally, verbose=True).splitlines()) > 60


def test_runs_of_different_plugins_never_share_a_row(tiny):
    right = honest.transcript(tiny)
    plugins = [{"vllm-spyre": "1.10.0"}, {"sendnn-inference": "2.6.3"}, {"sendnn-inference": "2.7"}]
    cases = [([right], {"versions": {"python": "3.12", **p, "vllm": "1"}}) for p in plugins]
    assert [row.backend for row in tally_of(tiny, *cases, cases[0]).rows] == [
        "eager (sendnn-inference 2.6.3)",
        "eager (sendnn-inference 2.7)",
        "eager (vllm-spyre 1.10.0)",
    ]
    assert [row.backend for row in tally_of(tiny, cases[0]).rows] == ["eager"]
