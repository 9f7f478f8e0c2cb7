"""Each request's settings apply to that request, to all of it, and to no other."""

import pytest

from vllm_spyre_tests import Capability, Constraint, Request, assert_matches_reference, requires
from vllm_spyre_tests.suite._inputs import SHORT, need_room, need_slots
from vllm_spyre_tests.suite._trials import NAMES, TOKENS, Trials

pytestmark = pytest.mark.sampling


@pytest.mark.parametrize("place", ["alone", "first", "last", "churn"])
@pytest.mark.parametrize("setting", NAMES)
def test_setting(engine, prompts, setting, place):
    need_room(engine, SHORT, TOKENS)
    need_slots(engine, 1 if place == "alone" else 3)
    trial = getattr(Trials(engine, prompts), setting)()
    without = engine.baseline([trial.without])[0]

    def neighbour(**given):
        return Request(prompts.of_length(SHORT - 2), **{"max_tokens": TOKENS, **given})

    # The twin has the same prompt, so the setting would change its answer too if it reached it.
    twin, sampler = trial.without, {"temperature": 0.9, "seed": 77}
    requests = {
        "alone": [trial.request],
        "first": [trial.request, twin, neighbour(**trial.rival), neighbour(**sampler)],
        "last": [neighbour(**trial.rival), twin, trial.request],
        "churn": [
            neighbour(max_tokens=3),
            trial.request,
            neighbour(**trial.rival, max_tokens=6),
            twin.but(arrives_at=6),
            neighbour(max_tokens=2, arrives_at=8),
            neighbour(**sampler, max_tokens=4, arrives_at=9),
            trial.request.but(arrives_at=14),
        ],
    }[place]
    transcript = engine.run(requests)
    assert_matches_reference(transcript)
    index = requests.index(trial.request)
    answers = {sample.tokens for sample in transcript.samples(index)}
    assert answers != {without.tokens} or engine.precision != "float32", (
        "the setting changed nothing"
    )
    assert place == "alone" or transcript.largest_batch > 1


def test_seeded_sampling_repeats(engine, prompts):
    """Where draws cannot be replayed, this is what holds a seed to its promise."""
    request = Request(prompts.of_length(SHORT), max_tokens=12, temperature=1.5, seed=4)
    others = [
        Request(prompts.of_length(SHORT), temperature=1.0, seed=9, phase=2),
        request.but(phase=2),
    ]
    transcript = engine.run([request, request.but(phase=1), *others, request.but(seed=5, phase=3)])
    assert_matches_reference(transcript)
    assert transcript[0].tokens == transcript[1].tokens != transcript[4].tokens
    assert transcript[3].tokens == transcript[0].tokens or engine.precision != "float32"


def test_seeded_beside_unseeded(engine, prompts):
    seeds = (None, 1, None, 2)
    assert_matches_reference(
        engine.run(Request(prompts.of_length(SHORT), temperature=1.3, seed=seed) for seed in seeds)
    )


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0.6}, {"temperature": 1.6}, {"temperature": 1.3, "top_k": 6, "top_p": 0.9}],
    ids=["cool", "hot", "cut"],
)
def test_unseeded_draws(engine, prompts, settings):
    """Every row has the same prompt, so rows that shared their noise would say the same."""
    tokens = min(engine.room(SHORT), 80)
    request = Request(prompts.of_length(SHORT), max_tokens=tokens, logprobs=1, **settings)
    transcript = engine.run([request] * max(4, 320 // tokens))
    assert_matches_reference(transcript)


def test_unseeded_rows_keep_their_own_settings(engine, prompts):
    hot = {"temperature": 2.0}
    rows = [
        {},
        hot | {"top_k": 2},
        hot | {"top_p": 0.1},
        hot,
        {"temperature": 0.05},
        hot | {"n": 2},
    ]
    transcript = engine.run(
        Request(prompts.of_length(SHORT), max_tokens=TOKENS - 2 * n, **row)
        for n, row in enumerate(rows)
    )
    assert_matches_reference(transcript)


_SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"enum": ["S", "M"]}},
    "required": ["ok", "size"],
    "additionalProperties": False,
}
_CONSTRAINTS = {
    "choice": Constraint(choice=("zebra", "quartz", "velvet")),
    "regex": Constraint(regex=r"[0-9]{3}-[a-f]{4}"),
    "json": Constraint(json_schema=_SCHEMA),
}


@requires(Capability.STRUCTURED_OUTPUT)
@pytest.mark.parametrize("place", ["alone", "first", "last", "churn"])
@pytest.mark.parametrize("kind", _CONSTRAINTS)
def test_structured_output(engine, prompts, kind, place):
    need_room(engine, SHORT, 64)
    plain = Request(prompts.of_length(SHORT), max_tokens=TOKENS)
    bound = plain.but(constraint=_CONSTRAINTS[kind], max_tokens=64, ignore_eos=False)
    rival = bound.but(constraint=Constraint(regex="[XYZ]{9}"))
    if kind == "json":  # JSON allows endless white space, and a penalty makes the model move on
        bound = bound.but(frequency_penalty=2.0)
    requests = {
        "alone": [bound],
        "first": [bound, plain, rival],
        "last": [rival, plain, bound],
        "churn": [
            plain.but(max_tokens=3),
            bound,
            rival,
            plain.but(arrives_at=5),
            bound.but(arrives_at=7),
        ],
    }[place]
    # Grammars compile in the background. With both compiled, the steps are the same in every run.
    engine.baseline([bound, rival.but(phase=1)])
    transcript = engine.run(requests)
    assert_matches_reference(transcript)
    assert transcript[requests.index(bound)].text != engine.baseline([plain])[0].text
