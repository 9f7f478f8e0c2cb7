"""A known failure excuses one behaviour: where, when and as it says."""

import pytest

from faultbank.planting import bank, planted
from tests import honest
from tests.honest import shifted, spoiled, verdict
from tests.kit import ONE_ENGINE
from vllm_spyre_tests import (
    Capability,
    EngineFacts,
    EngineSetup,
    EngineStep,
    Mode,
    Request,
    Transcript,
    UsageError,
)
from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._config import Options, files
from vllm_spyre_tests._records import Bounds, Crash
from vllm_spyre_tests._session import read_settings

SHIPPED = files.shipped("known_failures").content.known_failures
_ENTRY = """
[[known_failures]]
id = "ours"
reason = "r"
"""
_PICKS = 'shows.findings = ["token"]'


def outcome(tiny, name, *transcripts, **fields):
    entries = [k.but(tests=[]) for k in SHIPPED if k.id == name]
    assert entries
    return verdict(tiny, *transcripts, known_failures=entries, **fields).outcome


def stepped(transcript, *steps):
    """Each output gets its tokens in these steps."""
    outputs = zip(transcript.outputs, steps, strict=True)
    return transcript.but(outputs=[o.but(token_steps=s, prefill_steps=s[:1]) for o, s in outputs])


def picking(*places):
    """The n-th likeliest token at each position, counted from 1."""
    return lambda row, tokens: row.argsort()[-places[len(tokens)]]


def beside_a_greedy_one(tiny, request, pick):
    own = honest.written(tiny, [request], pick)
    other = honest.transcript(tiny, max_tokens=2)
    return Transcript(
        requests=[request, *other.requests], outputs=[own[0], other[0].but(request=1)]
    )


@pytest.mark.parametrize(
    ("places", "expected"),
    [((1, 1, 2, 1), "known_failure"), ((1, 2, 1, 1), "failed"), ((1, 1, 2, 2), "failed")],
)
def test_min_p_is_excused_only_on_the_step_after_a_greedy_request_joins(tiny, places, expected):
    request = Request([1, 2], max_tokens=4, temperature=1.0, min_p=1.0)
    both = stepped(beside_a_greedy_one(tiny, request, picking(*places)), (0, 1, 3, 4), (2, 3))
    assert outcome(tiny, "min-p-skipped", both) == expected


def test_the_new_finding_is_the_one_that_is_told(tiny):
    request = Request([1, 2], max_tokens=4, temperature=1.0, min_p=1.0)
    both = stepped(beside_a_greedy_one(tiny, request, picking(1, 1, 2, 2)), (0, 1, 3, 4), (2, 3))
    result = verdict(tiny, both, known_failures=[k for k in SHIPPED if k.id == "min-p-skipped"])
    assert (result.codes, result.failure.findings[0].position) == (("token.pick",), 3)


@pytest.mark.parametrize(("place", "expected"), [(2, "known_failure"), (3, "failed")])
def test_a_pick_is_judged_against_the_wrong_behaviour(tiny, place, expected):
    """The stop token is the likeliest. Masked one step too long, it gives way to the second."""
    stop = honest.transcript(tiny, max_tokens=3)
    request = stop.requests[0].but(min_tokens=2, stop_token_ids=stop[0].tokens[2:])
    both = stepped(beside_a_greedy_one(tiny, request, picking(1, 1, place)), (0, 1, 2), (0, 1))
    assert outcome(tiny, "min-tokens-late", both) == expected


@pytest.mark.parametrize(("drafts", "expected"), [({1: 1}, "known_failure"), ({1: 2}, "failed")])
def test_min_tokens_is_excused_only_after_a_draft_that_was_accepted_whole(tiny, drafts, expected):
    stop = honest.transcript(tiny, max_tokens=3)
    request = stop.requests[0].but(min_tokens=2, stop_token_ids=stop[0].tokens[2:])
    late = stepped(honest.written(tiny, [request], picking(1, 1, 2)), (0, 1, 1))
    assert outcome(tiny, "min-tokens-after-a-draft", spoiled(late, drafts=drafts)) == expected


@pytest.mark.parametrize(
    ("preempted", "place", "expected"),
    [((0,), 2, "known_failure"), ((), 2, "failed"), ((0,), 3, "failed")],
)
def test_a_seed_is_excused_only_after_a_preemption_and_within_the_cut_offs(
    tiny, preempted, place, expected
):
    replayed = honest.FLOAT32.but(capabilities=[Capability.RAW_LOGPROBS, Capability.SEEDED_REPLAY])

    def drawn(seed, *places):
        request = Request([1, 2], max_tokens=2, temperature=1.0, top_k=2, seed=seed)
        return stepped(honest.written(tiny, [request], picking(*places)), (0, 2))

    seeds = (
        s for s in range(99) if verdict(tiny, drawn(s, 1, 1), claims=replayed).outcome == "passed"
    )
    wrong = drawn(next(seeds), 1, place)
    wrong = wrong.but(steps=[EngineStep(number=1, paused=(0,), preempted=preempted)])
    assert outcome(tiny, "seed-restarts", wrong, claims=replayed) == expected


def test_a_fault_in_the_arithmetic_excuses_no_wrong_pick_from_right_logprobs(tiny):
    wrong = honest.written(tiny, [Request([1, 0, 2], max_tokens=2)], picking(1, 4))
    assert outcome(tiny, "bigcode-token-zero", wrong) == "failed"
    assert outcome(tiny, "bigcode-token-zero", shifted(wrong, -0.1, 0)) == "known_failure"


@pytest.mark.parametrize(
    ("lengths", "expected"), [((130, 58), "known_failure"), ((190, 190), "failed")]
)
def test_a_volume_is_excused_only_where_a_shorter_sequence_fits_it(tiny, lengths, expected):
    bounds = Bounds(slots=4, tokens=128, context=512, block=64, volume=285, pads_by_blocks=True)
    step = EngineStep(number=0, decoded=(0, 0), tokens=2, longest=max(lengths), lengths=lengths)
    over = honest.transcript(tiny).but(bounds=bounds, steps=[step])
    assert outcome(tiny, "volume-by-the-shorter", over) == expected


@pytest.mark.parametrize(("position", "expected"), [(6, "known_failure"), (1, "failed")])
def test_a_window_is_excused_only_once_the_sequence_has_outgrown_it(tiny, position, expected):
    right = honest.transcript(tiny)
    facts = EngineFacts(window=len(right.requests[0].prompt) + 4)
    wrong = shifted(right, -0.1, position)
    assert outcome(tiny, "window-from-a-block-edge", wrong, facts=facts) == expected


def test_a_mask_that_is_dropped_is_not_one_that_is_inverted(tiny):
    right = honest.transcript(tiny, max_tokens=2)
    request = right.requests[0].but(allowed_token_ids=right[0].tokens[:1])
    inverted = honest.written(tiny, [request], lambda row, _: _best_but(row, request))
    assert outcome(tiny, "allowed-token-ids", inverted) == "known_failure"
    assert outcome(tiny, "allowed-token-ids", right.but(requests=[request])) == "failed"


def _best_but(row, request):
    return next(token for token in row.argsort()[::-1] if token not in request.allowed_token_ids)


@pytest.mark.parametrize(("theta", "expected"), [(1e6, "known_failure"), (5e5, "failed")])
def test_a_model_that_is_read_wrongly_is_judged_as_it_is_read(tiny, theta, expected):
    misread = honest.transcript(tiny.configured({"rope_theta": theta}))
    assert outcome(tiny, "qwen3-rope-theta", misread) == expected


def test_a_stored_entry_can_put_no_code_into_a_models_configuration(tiny):
    assert tiny.configured({"auto_map": 1}) is tiny.configured({"rope_theta": "code"}) is None


@pytest.mark.parametrize("role", ["scenario", "calibration", "baseline"])
def test_a_crash_is_excused_by_its_words_wherever_it_comes(tiny, role):
    def crashed(words):
        crash = Crash(kind="crash", cause="take_draft_token_ids, says the kit", words=words)
        return Transcript(requests=[Request([1])], crash=crash, role=role)

    name = "speculation-not-refused"
    assert outcome(tiny, name, crashed("no take_draft_token_ids")) == "known_failure"
    assert outcome(tiny, name, crashed("something else")) == "failed"


def test_a_condition_that_raises_excuses_nothing_and_says_so(tiny):
    entry = {"id": "a", "reason": "", "where": {"plugin": "p"}, "shows": {"findings": ["logprob"]}}
    wrong = shifted(honest.transcript(tiny), -1)
    result = verdict(tiny, wrong, known_failures=[entry | {"when": "others[3].seed"}])
    assert (result.outcome, "IndexError" in result.message) == ("failed", True)


def settings_with(tmp_path, *lines):
    (tmp_path / "vllm-spyre-tests.toml").write_text(_ENTRY + "\n".join(lines))
    return read_settings(Options(backend=["eager"]), tmp_path)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('when = "reqest.seed"', "Did you mean 'request'"),
        ('when = "request.minp"', "Did you mean 'min_p'"),
        ('when = "request.seed ="', "no Python expression"),
        ('when = "request.__class__"', "unknown name '__class__'"),
        ("when = \"open('x')\"", "unknown name 'open'"),
        ('when = "left"\nshows.config.rope_theta = "1"', "goes with findings alone"),
        ('shows.as_if.topk = "0"', "Did you mean 'top_k'"),
    ],
)
def test_a_mistake_in_an_entry_is_refused(tmp_path, line, words):
    with pytest.raises(UsageError, match=words):
        settings_with(tmp_path, 'where.plugin = "vllm"', _PICKS, line)


@pytest.mark.parametrize(
    ("plugin", "applies", "notice"),
    [
        ("ibm-fms", True, ""),
        ("VLLM_Spyre", True, ""),
        ("sendnn-inference", False, ""),
        ("vllm-spire", False, "Did you mean 'vllm-spyre'"),
    ],
)
def test_an_entry_applies_to_any_installed_package(tmp_path, plugin, applies, notice):
    settings, eager = (
        settings_with(tmp_path, f'where.plugin = "{plugin}"', _PICKS, 'tests = ["*"]'),
        registry.load("eager"),
    )
    setup = EngineSetup(mode=Mode.STATIC, shapes=eager.shapes, dtype="float32")
    ids = [known.id for known in settings.known_failures.on(eager, setup, "tiny-llama")]
    assert ("ours" in ids, bool(settings.notices)) == (applies, bool(notice))
    assert notice in " ".join(settings.notices)


@pytest.mark.long
@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_pattern_that_matches_no_test_is_told(warm, workers):
    patterns = (
        'sometimes = ["test_setting[topk-*]", "test_setting[top_k-*]", "test_natural_prompts"]'
    )
    where = 'where = { plugin = "ibm-fms", versions = ">=1.0" }'
    warm.write("vllm-spyre-tests.toml", _ENTRY + "\n".join([where, _PICKS, patterns]))
    result = warm("check", *ONE_ENGINE, "-m", "basic", "-n", workers)
    (idle,) = result.report["notices"]
    assert "'test_setting[topk-*]' matches no test" in idle
    assert idle in result.output
    assert result.report["cases"][0]["plugin"] == "vllm-spyre 1.10.0"


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "test"), [("min-p-of-one", "min_p"), ("min-tokens-at-the-maximum", "min_tokens")]
)
def test_a_second_fault_in_a_setting_is_not_excused(run, plugin, fault, test):
    with planted(bank()[fault], plugin):
        result = run("check", *ONE_ENGINE, "-k", f"test_crossed and {test}")
    assert (result.code, [*result.outcomes.values()]) == (1, ["failed"])


def test_a_known_crash_is_known_in_the_cards_precision_too(warm):
    warm.write("vllm-spyre-tests.toml", 'hardware.cpu.precision = "dlfloat16"')
    result = warm("check", "--model", "tiny-llama", "--mode", "prefix", "-k", "done_or_refused")
    assert [*result.outcomes.values()] == ["known_failure"]


@pytest.mark.parametrize(
    ("start", "multimodal", "outcome"),
    [(257, True, "known_failure"), (258, True, "failed"), (257, False, "failed")],
)
def test_only_a_second_bos_on_a_model_with_images_is_known(tiny, start, multimodal, outcome):
    (entry,) = (known for known in SHIPPED if known.id == "chat-doubles-bos")
    right = honest.asking(honest.transcript(tiny), messages=[{"role": "user", "content": "Hi"}])
    wrong = honest.spoiled(right, prompt=(start, *right[0].prompt))
    facts = EngineFacts(multimodal=multimodal)
    assert honest.verdict(tiny, wrong, known_failures=[entry], facts=facts).outcome == outcome


def test_no_shipped_entry_excuses_more_than_its_fault_can_do():
    """Only one test may show NaN as known, and wrong numbers need a condition, a bound or a model."""
    for known in files.shipped("known_failures").content.known_failures:
        shows, name = known.shows, known.id
        if {"logprob", "logprob.invalid"} & {*shows.findings} and not shows.config:
            assert name == "image-padding-unwritten"
            assert not known.narrowed_to("test_images_in_padded_prompts_on_zeroed_memory")
        if known.is_of_arithmetic:
            assert known.when or shows.such_that or shows.config, name
        if {"crash", "start", "mode", "growth"} & {*shows.findings}:
            assert shows.words, name


def test_a_fix_of_any_fault_of_a_spyre_plugin_is_noticed():
    every = files.shipped("known_failures").content.known_failures
    of_plugins = [known for known in every if known.where.plugin != "vllm"]
    proven = {
        (known.id, known.where.plugin) for known in of_plugins if known.tests or known.shown_by
    }
    assert {(known.id, known.where.plugin) for known in of_plugins} == proven
