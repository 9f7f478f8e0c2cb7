"""Each request's settings apply to that request, to all of it, and to no other."""

import pytest

from vllm_spyre_tests import Capability, Constraint, Request, requires
from vllm_spyre_tests.suite._inputs import SHORT, prove_together
from vllm_spyre_tests.suite._trials import NAMES, TOKENS, Trials

pytestmark = pytest.mark.sampling
each_place = pytest.mark.parametrize(
    "place",
    [  # "churn" moves the request through the rows of a batch, so it stands for the others.
        pytest.param("alone", marks=[pytest.mark.vllm_last_mode, pytest.mark.vllm_spare]),
        pytest.param("first", marks=[pytest.mark.vllm_last_mode, pytest.mark.vllm_spare]),
        pytest.param("last", marks=[pytest.mark.vllm_last_mode, pytest.mark.vllm_spare]),
        "churn",
    ],
)


@each_place
@pytest.mark.parametrize("setting", NAMES)
def test_setting(engine, prompts, setting, place):
    """A trial is a request whose answer the setting changes, and `place` is its row in the batch.

    With "churn", other requests join and leave around it. `trial.rival` is the setting with
    another value, and `trial.without` is the request without the setting.
    """
    if setting == "seed" and not engine.has(Capability.SEEDS):
        pytest.skip("the backend takes no seeds")
    engine.need_room(SHORT, TOKENS)
    engine.need_slots(1 if place == "alone" else 3)
    trial = getattr(Trials(engine, prompts), setting)()
    usual_answer = engine.baseline([trial.without])[0]

    def neighbour(**given):
        return Request(prompts.of_length(SHORT - 2), **{"max_tokens": TOKENS, **given})

    # The twin has the same prompt, so its answer changes if the setting leaks into its row.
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
    transcript = engine.verify(requests)
    index = requests.index(trial.request)
    answers = {sample.tokens for sample in transcript.samples(index)}
    if not (place == "alone" or transcript.largest_batch > 1):
        engine.inconclusive("it never shared a step")
    if answers == {usual_answer.tokens}:
        engine.inconclusive("the setting changed no token")


# "cut_offs" is `top_k`, `top_p` and `min_p` together.
@pytest.mark.parametrize("setting", ["min_p", "cut_offs", "min_tokens", "logit_bias"])
def test_setting_in_a_steady_batch(engine, prompts, setting):
    """The trial runs beside a greedy request that outlasts it, so a fault in joining or leaving a
    batch cannot hide a fault in the setting.
    """
    engine.need_slots(2)
    trial = getattr(Trials(engine, prompts), setting)()
    greedy = Request(prompts.of_length(SHORT), max_tokens=TOKENS + 4)
    transcript = engine.verify([greedy, trial.request])
    prove_together(engine, transcript, 0, 1)


def stops_are_kept(engine, prompts, **fields):
    """Keep a stop string and a stop token in the text, beside twins that leave them out."""
    plain = Request(prompts.reseeded("stops").of_length(SHORT), max_tokens=20, **fields)
    texts = {token: prompts.decode([token], True) for token in engine.baseline([plain])[0].tokens}
    legible = [token for token, text in texts.items() if text.isascii() and text.strip()]
    engine.inconclusive("the answer has no text to stop at", unless=legible)
    stops = [{"stop": [texts[legible[-1]]]}, {"stop_token_ids": legible[-1:]}]
    transcript = engine.verify(
        plain.but(include_stop_str_in_output=keep, phase=phase, **stop)
        for phase, stop in enumerate(stops)
        for keep in (True, False)
    )
    if any(output.finish_reason != "stop" for output in transcript.outputs):
        engine.inconclusive("a near-tie took an answer past its stop")


def test_stops_kept_in_the_text(engine, prompts):
    stops_are_kept(engine, prompts)


@pytest.mark.server
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_stops_kept_in_the_text_over_http(engine, prompts, stream):
    stops_are_kept(engine, prompts, stream=stream)


@requires(Capability.SEEDS)
def test_seeded_sampling_repeats(engine, prompts):
    """Where the kit cannot reproduce the engine's random draws, `verify` still fails two
    requests with one seed that pick different tokens from the same logprobs. Two answers that get
    past it must so have come from different logprobs. The phases run one after another.
    """
    request = Request(prompts.of_length(SHORT), max_tokens=12, temperature=1.5, seed=4)
    zero = request.but(seed=0)
    other = Request(prompts.of_length(SHORT), temperature=1.0, seed=9)
    phases = [[request], [request], [zero], [zero], [other.but(max_tokens=2), other, request, zero]]
    transcript = engine.verify(r.but(phase=n) for n, phase in enumerate(phases) for r in phase)
    assert transcript[0].tokens != transcript[2].tokens, "another seed should give another answer"
    if transcript[0].tokens != transcript[1].tokens and not engine.has(Capability.SEEDED_REPLAY):
        engine.inconclusive("one seed gave two answers, from logprobs that were not the same")


def test_a_seed_is_taken_or_refused(engine, prompts):
    """A backend that lacks seeds may refuse one, and its other requests must not notice."""
    engine.adapt = lambda request: engine.fit(request).but(seed=request.seed)
    plain = Request(prompts.of_length(SHORT), max_tokens=4)
    engine.verify([plain, plain.but(temperature=1.0, seed=1, arrives_at=1)])


@requires(Capability.SEEDS)
def test_seeded_beside_unseeded(engine, prompts):
    seeds = (None, 1, None, 2)
    engine.verify(Request(prompts.of_length(SHORT), temperature=1.3, seed=seed) for seed in seeds)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"temperature": 0.6}, id="cool", marks=pytest.mark.vllm_last_mode),
        pytest.param({"temperature": 1.6}, id="hot"),
        pytest.param(
            {"temperature": 1.3, "top_k": 6, "top_p": 0.9},
            id="cut",
            marks=pytest.mark.vllm_last_mode,
        ),
        pytest.param(
            {"temperature": 2.0, "top_k": 150}, id="long_tail", marks=pytest.mark.vllm_last_mode
        ),
    ],
)
@pytest.mark.vllm_order("early")
def test_unseeded_draws(engine, prompts, settings):
    """Rows that shared random numbers would say the same. They have one prompt, and when they are
    hot, their distributions stay alike even after their answers have parted.
    """
    tokens = min(engine.room(SHORT), 80)
    request = Request(prompts.of_length(SHORT), max_tokens=tokens, **settings)
    if (
        engine.precision == "float32"
    ):  # Hugging Face's logprobs stand in, so 1 in place of 5 will do.
        request = request.but(logprobs=1)
    engine.verify([request] * max(4, 320 // tokens))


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
    engine.verify(
        Request(prompts.of_length(SHORT), max_tokens=TOKENS - 2 * n, **row)
        for n, row in enumerate(rows)
    )


def test_cold_rows_stay_cold_as_hot_ones_come_and_go(engine, prompts):
    """A token drawn at a hot neighbour's temperature is all but impossible in a cold row."""
    engine.need_slots(3)
    rows = [(2.0, 3, 0), (2.0, 9, 0), (0.05, TOKENS, 0), (2.0, 6, 7), (0.05, 9, 8), (2.0, 3, 12)]
    transcript = engine.verify(
        Request(
            prompts.of_length(SHORT), temperature=temperature, max_tokens=count, arrives_at=step
        )
        for temperature, count, step in rows
    )
    engine.inconclusive("no cold row ran beside a hot one", unless=transcript.shared_a_step(1, 2))


def test_long_draws_near_their_cut_off(engine, prompts):
    """A slightly wrong temperature moves the `min_p` cut-off, and changes one token in twenty."""
    tokens = min(engine.room(SHORT), 40)
    engine.verify(
        Request(
            prompts.of_length(SHORT), max_tokens=tokens, temperature=1.5, min_p=0.2, seed=n, phase=n
        )
        for n in range(3)
    )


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
    "json_object": Constraint(json_object=True),
}


@requires(Capability.STRUCTURED_OUTPUT)
@each_place
@pytest.mark.parametrize("kind", _CONSTRAINTS)
def test_structured_output(engine, prompts, kind, place):
    engine.need_room(SHORT, 64)
    plain = Request(prompts.of_length(SHORT), max_tokens=TOKENS)
    constrained = plain.but(constraint=_CONSTRAINTS[kind], max_tokens=64, ignore_eos=False)
    rival = constrained.but(constraint=Constraint(regex="[XYZ]{9}"))
    if kind.startswith("json"):
        # JSON allows endless white space, and a penalty makes the model move on.
        constrained = constrained.but(frequency_penalty=2.0)
    requests = {
        "alone": [constrained],
        "first": [constrained, plain, rival],
        "last": [rival, plain, constrained],
        "churn": [
            plain.but(max_tokens=3),
            constrained,
            rival,
            plain.but(arrives_at=5),
            constrained.but(arrives_at=7),
        ],
    }[place]
    # Grammars compile in the background. Compile both first, so that every run has the same steps.
    engine.baseline([constrained, rival.but(phase=1)])
    transcript = engine.verify(requests)
    if transcript[requests.index(constrained)].text == engine.baseline([plain])[0].text:
        engine.inconclusive("the model obeys the constraint unasked")


@requires(Capability.STRUCTURED_OUTPUT)
def test_settings_apply_among_the_legal_tokens(engine, prompts):
    """One request has no logprobs, so only Hugging Face can say which legal token is likeliest."""
    letters = Constraint(regex="[a-z ]{40}")
    constrained = Request(
        prompts.of_length(SHORT), max_tokens=12, constraint=letters, ignore_eos=False
    )
    rows = [
        {"logprobs": None},
        {"frequency_penalty": 2.0},
        {"temperature": 1.5, "seed": 3, "top_k": 3},
    ]
    engine.verify(constrained.but(**row) for row in rows)
