"""Each sampling setting is combined with events in its batch, such as an abort. The cases cover
every pair of values in `DIMENSIONS`, and run one after another.
"""

import pytest

from vllm_spyre_tests import Capability, Request, pairwise
from vllm_spyre_tests.suite._inputs import SHORT

pytestmark = pytest.mark.sampling
TOKENS = 12
_HOT = {"temperature": 2.0, "seed": 8}
"""vLLM 0.28 refuses any higher temperature."""
_LEVELS = ("low", "middle", "high")


def _values(ids):
    """Return a low, a middle and a high value of each setting. The model favours the `ids`."""
    return {
        "temperature": [{"temperature": t, "seed": 8} for t in (0.02, 1.0, 2.0)],
        "seed": [_HOT | {"seed": seed} for seed in (0, 2**31, 2**62)],
        "top_k": [_HOT | {"top_k": k} for k in (1, 50, 150)],
        "top_p": [_HOT | {"top_p": p} for p in (0.001, 0.5, 0.95)],
        "min_p": [_HOT | {"min_p": p} for p in (0.02, 0.3, 1.0)],
        "repetition_penalty": [{"repetition_penalty": p} for p in (0.3, 0.8, 4.0)],
        "presence_penalty": [{"presence_penalty": p} for p in (-2.0, -1.0, 2.0)],
        "frequency_penalty": [{"frequency_penalty": p} for p in (-2.0, -1.0, 2.0)],
        "logit_bias": [
            {"logit_bias": dict.fromkeys(ids[:count], bias)}
            for count, bias in ((len(ids), -100), (len(ids), 2.5), (1, 100))
        ],
        "min_tokens": [{"min_tokens": n, "stop_token_ids": ids} for n in (1, 3, TOKENS)],
        "allowed_token_ids": [{"allowed_token_ids": ids[:count]} for count in (1, 3, len(ids))],
    }


DIMENSIONS = {
    "setting": list(_values([0])),
    "value": _LEVELS,
    "logprobs": ("on", "off", "off_for_all"),
    # Rivals have the same setting with another value.
    "neighbours": ("greedy", "rivals", "sampled"),
    # Who ends early, and who is aborted. "before" and "after" are places in the batch, counted from
    # the request with the setting ("itself").
    "departure": ("none", "one_before", "two_at_once", "itself"),
    "abort": ("none", "before", "after"),
    # With unused room, one request stops long before its `max_tokens`.
    "room": ("used", "unused"),
    "edge": ("none", "prompt_ends_on_it", "answer_crosses_it"),  # the edge of a KV cache block
}
ROWS = pairwise(DIMENSIONS)
_IN_EVERY_MODE = ("temperature", "min_p", "min_tokens", "logit_bias")
"""The last three are vLLM's logits processors, whose state each model runner has to keep."""


@pytest.mark.parametrize(
    "setting",
    [
        pytest.param(name, marks=() if name in _IN_EVERY_MODE else pytest.mark.vllm_last_mode)
        for name in DIMENSIONS["setting"]
    ],
)
@pytest.mark.vllm_order("early")
def test_crossed(engine, prompts, setting):
    if setting == "seed" and not engine.has(Capability.SEEDS):
        pytest.skip("the backend takes no seeds")
    engine.need_slots(4)
    engine.need_room(engine.shapes.block, TOKENS)
    shared = prompts.reseeded("crossings")  # the same for every setting, so the baseline runs once
    baseline = engine.baseline(
        Request(shared.of_length(SHORT), max_tokens=TOKENS) for _ in range(4)
    )
    rows = [row for row in ROWS if row["setting"] == setting]
    transcript = engine.verify(
        request.but(phase=phase)
        for phase, row in enumerate(rows)
        for request in _batch(engine, prompts, baseline, row)
    )
    engine.inconclusive(
        "no three requests decoded in one step", unless=transcript.largest_batch > 2
    )


def _batch(engine, prompts, baseline, row):
    """Build one case: four requests, of which the second has the setting.

    The baseline, an earlier run of four plain requests, tells in which steps their tokens come.
    """
    favoured = [
        token for output in baseline.outputs for token in output.tokens if token not in prompts.eos
    ]
    values, level = (
        _values(list(dict.fromkeys(favoured)))[row["setting"]],
        _LEVELS.index(row["value"]),
    )
    block = engine.shapes.block
    length = {"none": SHORT, "prompt_ends_on_it": block, "answer_crosses_it": block - 3}[
        row["edge"]
    ]
    beside = {"greedy": {}, "rivals": values[level - 1], "sampled": {"temperature": 0.9, "seed": 7}}
    batch = [
        Request(prompts.of_length(SHORT), max_tokens=TOKENS, **beside[row["neighbours"]]),
        Request(prompts.of_length(length), max_tokens=TOKENS, **values[level]),
        Request(prompts.of_length(SHORT), max_tokens=TOKENS, **beside[row["neighbours"]]),
        Request(baseline.requests[3].prompt, max_tokens=TOKENS),
    ]
    if row["room"] == "unused":
        most = min(engine.room(SHORT), engine.room(length), 3 * block)
        batch[3] = batch[3].but(max_tokens=most, stop_token_ids=baseline[3].tokens[TOKENS // 2 :])

    step = baseline[3].token_steps[2]  # leavers end here, at the last request's third token
    leavers = {"none": [], "one_before": [0], "two_at_once": [0, 2], "itself": [1]}
    for index in leavers[row["departure"]]:
        count = sum(earlier <= step for earlier in baseline[index].token_steps)
        least = min(batch[index].min_tokens, count)
        batch[index] = batch[index].but(max_tokens=count, min_tokens=least)
    if row["departure"] == "itself":  # its slot goes to the same prompt, without the setting
        batch.append(Request(batch[1].prompt, max_tokens=3, arrives_at=step + 1))
    for index in {"none": [], "before": [0], "after": [2]}[row["abort"]]:
        batch[index] = batch[index].but(aborted_at=step - 1)

    without_logprobs = {"on": [], "off": [1], "off_for_all": range(len(batch))}[row["logprobs"]]
    return [r.but(logprobs=None) if n in without_logprobs else r for n, r in enumerate(batch)]
