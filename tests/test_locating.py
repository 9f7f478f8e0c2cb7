"""A wrong layer is named, and what is not wrong is not."""

from collections import Counter

import pytest

from faultbank.planting import bank, copy_plugin, planted
from tests.kit import HEADER, ONE_ENGINE
from tests.manual import assert_shown
from vllm_spyre_tests import Transcript
from vllm_spyre_tests._judge import located
from vllm_spyre_tests._records import Comparison, Finding, Judgement, Limits, Stage, Trace, Verdict
from vllm_spyre_tests._report import Row

FAULTS = bank()
BASIC = ("check", *ONE_ENGINE, "-m", "basic")
_LOADED = "        self.model.eval()\n"


def after_loading(line):
    return FAULTS["one-layer"].but(edits=[(_LOADED, f"{_LOADED}        {line}\n")])


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["residual-shrinks", "attention-in-decode-only", "logits-2-percent"]
)
def test_a_fault_inside_the_model_is_located(run, plugin, name):
    with planted(FAULTS[name], plugin):
        result = run(*BASIC)
    (case,) = result.report["cases"]
    assert FAULTS[name].is_at(case["location"])
    assert "\nlocation: " in result.output
    page = (result.folder / "report.html").read_text()
    assert 0 < page.find("Location: <b>") < page.find("Error by layer and position")
    assert run("judge", result.folder, report="again").report["cases"] == [case]


@pytest.mark.long
def test_a_fault_in_a_library_is_located_at_its_first_position(kit):
    plugin = copy_plugin(kit.folder / "copy")
    with planted(fault := FAULTS["rotary-in-bfloat16"], plugin):
        result = kit("check", *ONE_ENGINE, "-k", fault.try_first, PYTHONPATH=str(plugin.parent))
    assert fault.is_at(result.case(fault.try_first)["location"])
    assert_shown("how-to/failure.md", 1, result.output)


def test_the_edge_is_exact_and_only_the_first_failure_of_a_cause_is_looked_into(run, plugin):
    late = "lambda _, __, out: out * (1 + (torch.arange(out.shape[1]) >= 101)[:, None] * 0.5)"
    fault = after_loading(
        f"self.model.base_model.layers[1].ff_sub_layer.register_forward_hook({late})"
    )
    run.write(
        "test_two.py",
        HEADER
        + """
@pytest.mark.parametrize("length", [128, 192])
def test_long(engine, prompts, length):
    engine.verify([Request(prompts.of_length(length), max_tokens=2)])
""",
    )
    with planted(fault, plugin):
        result = run("check", *ONE_ENGINE, "test_two.py")
    first, second = result.report["cases"]
    assert first["location"] == {"layer": 1, "part": "mlp", "position": 101}
    assert (second["outcome"], second["location"]) == ("failed", None)
    assert len(list(result.folder.glob("repro/*.py"))) == 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "settings", "area"),
    [
        ("gelu-for-silu", "", "model arithmetic"),
        ("top-k", "temperature=9, seed=1, top_k=2", "sampler"),
    ],
)
def test_a_wrong_pick_without_logprobs_is_traced_by_a_rerun(run, plugin, name, settings, area):
    request = f"Request(prompts.of_length(9), max_tokens=60, logprobs=None, {settings})"
    run.write("test_it.py", f"{HEADER}def test_it(engine, prompts): engine.verify([{request}])")
    with planted(FAULTS[name], plugin):
        case = run("check", *ONE_ENGINE, "test_it.py").case("test_it")
    assert (case["codes"], case["diagnosis"]["area"]) == (["token.pick"], area)
    assert case["location"] is None if settings else FAULTS[name].is_at(case["location"])


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "blame"),
    [("decode-position", "position 46 was given as 47"), ("mask-leak", "the mask and the cache")],
)
def test_wrong_inputs_are_not_blamed_on_a_layer(run, plugin, name, blame):
    with planted(FAULTS[name], plugin):
        (case,) = run(*BASIC).report["cases"]
    assert case["location"] is None
    assert blame in case["message"]


def test_a_fault_that_hooks_take_away_is_located_from_its_logprobs(run, plugin):
    unhooked = "out if self.model.base_model.embedding._forward_hooks else 1.1 * out"
    fault = after_loading(f"self.model.head.register_forward_hook(lambda _, __, out: {unhooked})")
    with planted(fault, plugin):
        (case,) = run(*BASIC).report["cases"]
    assert case["location"] == {"layer": None, "part": "head", "position": None}
    assert "points at the compiler" in case["message"]


def test_an_engine_with_hooks_runs_without_cuda_graphs(run, plugin):
    with planted(bank()["gelu-for-silu"], plugin):
        result = run("check", *ONE_ENGINE, "-m", "basic")
    judged, hooked = (
        result.folder / f"engine-logs/eager-continuous-tiny-llama.{n}.log" for n in (1, 2)
    )
    assert ["enforce_eager=True" in log.read_text() for log in (judged, hooked)] == [False, True]


def test_a_fault_is_located_with_tensor_parallelism(run, plugin):
    with planted(FAULTS["gelu-for-silu"], plugin):
        result = run("check", *ONE_ENGINE, "-m", "multi and not server", "-x")
    assert FAULTS["gelu-for-silu"].is_at(result.report["cases"][0]["location"])
    assert '"tensor_parallel": 2' in min(result.folder.glob("repro/*.json")).read_text()


@pytest.mark.parametrize(
    ("more", "part"),
    [
        ({}, "attention"),
        ({"unseen": [0]}, None),
        ({"masked": {1: 3}}, None),
        ({"unseen": [2]}, "attention"),
    ],
)
def test_attention_is_named_only_if_all_that_it_read_was_seen(more, part):
    stages = [
        Stage(layer=None, part="embedding", shares=[0, 0, 0]),
        Stage(layer=0, part="attention", shares=[0, 9, 0]),
        Stage(layer=0, part="mlp", shares=[9, 9, 0]),
    ]
    location = located(Comparison(stages=stages, **more)).location
    assert (location and location.part) == part


@pytest.mark.parametrize("order", [1, -1])
def test_a_red_row_has_the_figures_of_its_failure_and_no_headroom(order):
    row = Row("b", "m", "model", "")
    for outcome, error in [("passed", 5e-4), ("failed", 7e-6)][::order]:
        names = {"id": "t", "backend": "b", "mode": "m", "model": "model"}
        limits = Limits(logprob=1e-3, origin="float32")
        row.outcomes[outcome] += 1
        row.add_figures(Verdict(**names, outcome=outcome, max_error=error, limits=limits))
    assert row.figures() == ("7.0e-06", "1.0e-03", "-")


@pytest.mark.parametrize("order", [1, -1])
def test_a_rows_error_and_limit_are_of_the_test_that_came_closest(order):
    row = Row("b", "m", "model", "")
    for error, limit in [(0.09, 0.18), (0.06, 0.1), (None, 0.05), (0.02, 0.08)][::order]:
        names = {"id": "t", "backend": "b", "mode": "m", "model": "model"}
        limits = Limits(logprob=limit, origin="bfloat16")
        row.add_figures(Verdict(**names, outcome="passed", max_error=error, limits=limits))
    assert row.figures() == ("6.0e-02", "1.0e-01", "1.7x")


def test_a_test_that_is_marked_for_liveness_compares_nothing(run, plugin):
    run.write(
        "test_alive.py",
        HEADER
        + """
@pytest.mark.vllm_engine(liveness_only=True)
def test_alive(engine, prompts):
    engine.verify([Request(prompts.of_length(9), max_tokens=4)])
""",
    )
    with planted(FAULTS["gelu-for-silu"], plugin):
        result = run("check", *ONE_ENGINE, "test_alive.py")
    assert (result.code, result.case("test_alive")["checked"]) == (0, "liveness")
    assert "NOT COMPARED" in result.output


def test_a_red_row_leaves_out_the_errors_of_right_requests():
    failure = Judgement(
        transcript=Transcript(requests=()),
        findings=[Finding(code="token.pick", message="", request=1)],
        traces=[Trace(request=0, errors=[7e-6]), Trace(request=1)],
    )
    row = Row("b", "m", "model", "", outcomes=Counter(failed=1))
    names = {"id": "t", "backend": "b", "mode": "m", "model": "model"}
    row.add_figures(Verdict(**names, outcome="failed", max_error=7e-6, failure=failure))
    assert row.figures()[0] == "-"
