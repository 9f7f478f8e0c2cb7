"""The rules of the plan, and its covering array. These tests also run on the stack `sendnn`."""

import ast
import itertools
import json
import random
import re

import pytest

from tests import plans
from tests.kit import ROOT
from tests.manual import assert_shown
from tests.test_native import GPUS
from vllm_spyre_tests import installed_version, pairwise
from vllm_spyre_tests._base import covering
from vllm_spyre_tests._config import files
from vllm_spyre_tests._plan import selection, thinning
from vllm_spyre_tests._pytest import SUITE

VENDOR = GPUS.but(distribution="acme", hardware="npu", devices=4)


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    return plans.collected(tmp_path_factory.mktemp("plan"), WITH_STARTS="1")


def meetings(rows, strength):
    names = ([f"{name}={value}" for name, value in row.items()] for row in rows)
    return {frozenset(some) for row in names for some in itertools.combinations(row, strength)}


def all_but_the_forbidden(array, strength):
    ruled_out = {frozenset(x.split(" + ")) for some in array["forbidden"].values() for x in some}
    values = [[f"{name}={value}" for value in some] for name, some in array["factors"].items()]
    return {
        frozenset(meeting)
        for factors in itertools.combinations(values, strength)
        for meeting in itertools.product(*factors)
        if ruled_out.isdisjoint(map(frozenset, itertools.combinations(meeting, 2)))
    }


@pytest.mark.long
def test_every_allowed_pair_meets_in_an_engine_of_the_default_run(default):
    (array,) = default.arrays
    assert array["engines"].keys() == default.starts.keys()
    assert not array["over_budget"]
    allowed = all_but_the_forbidden(array, 2)
    assert meetings(array["engines"].values(), 2) == allowed
    assert len(allowed) == array["allowed"]


@pytest.mark.long
def test_every_model_meets_the_cards_path_and_every_other_way_to_start(default):
    (array,) = default.arrays
    models = array["factors"]["model"]
    assert {"tiny-llama", "tiny-fp8", "tiny-mistral3", "tiny-narrow-embedding"} <= {*models}
    ways = ["backend=rehearsal", "tensor_parallel=2", "interface=server", "sizes=none"]
    ways += ["sizes=off_grid", "saved_as=sharded", "saved_as=bin", "saved_as=hub"]
    # A switch may replace the usual path, so these pairs must meet where none is turned.
    switches = [name for name, values in array["factors"].items() if values[0] == "default"]
    usual = [row for row in array["engines"].values() if {row[n] for n in switches} == {"default"}]
    wanted = {frozenset([f"model={model}", way]) for model in models for way in ways}
    # A known failure rules these out: the plugin drops a pooling model's revision.
    poolers = ("tiny-narrow-embedding", "tiny-narrow-scoring")
    assert wanted - meetings(usual, 2) == {frozenset([f"model={m}", ways[-1]]) for m in poolers}
    assert frozenset(["backend=rehearsal", "sizes=small"]) in meetings(usual, 2)


@pytest.mark.long
def test_each_engine_is_started_with_the_values_that_it_stands_for(default):
    for name, row in default.arrays[0]["engines"].items():
        start = default.starts[name]
        arguments, model = start["arguments"], start["arguments"]["model"]
        assert start["server"] == (row["interface"] == "server")
        assert arguments.get("tensor_parallel_size", 1) == int(row["tensor_parallel"])
        caches = None if row["mode"] == "static" else row["mode"] == "prefix"
        assert arguments.get("enable_prefix_caching") == caches
        assert ("revision" in arguments) == (row["saved_as"] == "hub")
        assert ("-as-" in model) == (row["saved_as"] in ("sharded", "bin"))
        (compiler,) = (
            value for key, value in start["env"].items() if key.endswith("_DYNAMO_BACKEND")
        )
        assert compiler == {"eager": "eager", "rehearsal": "sendnn"}[row["backend"]]
        if row["mode"] != "static":
            slots = {"small": 4, "off_grid": 3, "none": None, "past_caps": 37}[row["sizes"]]
            assert arguments.get("max_num_seqs") == slots
        for switch, value in row.items():
            assert not switch.isupper() or value == "default" or start["env"][switch] == value


@pytest.mark.long
def test_the_plan_is_the_same_with_no_cache_and_another_hash_seed(default, tmp_path):
    variables = {"PYTHONHASHSEED": "7", "VLLM_SPYRE_TESTS_CACHE": str(tmp_path / "cache")}
    again = plans.collected(tmp_path, **variables)
    assert (again.tests, again.arrays) == (default.tests, default.arrays)


@pytest.mark.long
def test_at_strength_3_every_triple_meets(tmp_path):
    (array,) = plans.collected(tmp_path, "--vllm-strength=3", "--vllm-model=tiny-llama").arrays
    met = meetings(array["engines"].values(), 3)
    assert len(met) == array["allowed"]
    # Three values may clash where no two of them do, as with no sizes in chunks offline.
    assert all("sizes=none" in triple for triple in all_but_the_forbidden(array, 3) - met)


@pytest.mark.long
def test_each_mode_has_a_main_engine_with_the_whole_suite(default):
    def functions(mode):
        found = (
            re.match(rf"(\w+)\[eager-{mode}-tiny-llama(\]|-(top_k|temperature|first)\W)", t)
            for t in default.tests
        )
        return {match[1] for match in found if match}

    about_the_cache = re.compile("prefix|cache|next_turn|same_blocks|hits|identical_prompts")
    assert len(functions("prefix")) > 50
    lacking = functions("prefix") - functions("chunked")
    assert not [name for name in lacking if not about_the_cache.search(name)]
    assert "test_setting[eager-chunked-tiny-llama-top_k-churn]" in default.tests


@pytest.mark.long
def test_every_test_of_the_suite_is_collected_for_some_engine(tmp_path):
    written = re.findall(r"def (test_\w+)", "".join(p.read_text() for p in SUITE.glob("test_*.py")))
    (tmp_path / "vllm-spyre-tests.toml").write_text(
        '[[hardware.gpu.add]]\nid = "tiny-granitemoehybrid"\nname = "all"'
    )
    everything = ("-m", "slow or not slow")
    tests = [
        *plans.collected(tmp_path, *everything).tests,
        *plans.collected(tmp_path, *everything, on=GPUS).tests,
    ]
    seen = {test.rpartition("::")[2].partition("[")[0] for test in tests}
    # These need the user's files, `-m sweep`, static batching, a model with recurrent layers, or
    # a plugin that has several ways to encode images.
    needs_more = re.compile(
        "own_prompts|scenario|test_architecture|test_state_|static|warmup|shapes|every_worker_gets"
    )
    assert not [name for name in {*written} - seen if not needs_more.search(name)]


@pytest.mark.long
@pytest.mark.parametrize("budget", [15, 40])
def test_a_vendors_device_gets_its_budget_of_starts_and_no_more(tmp_path, budget):
    options = [f"--vllm-max-starts={budget}"] * (budget != 15)
    plan = plans.collected(tmp_path, *options, on=VENDOR)
    restarts = sum("no_speedups" in name for name in plan.engines)
    assert len(plan.engines) + restarts == budget
    (array,) = plan.arrays
    for part in ("tp2", "tp4", "ngram", "kv_decode", "pipeline2", "as_sharded", "bare"):
        assert any(part in name for name in plan.engines), part
    models = {row["model"] for row in array["engines"].values()}
    assert models >= {"tiny-fp8", "tiny-mixtral"}
    assert models & {"tiny-mistral3", "tiny-llava-next"}
    assert budget == 15 or models == {*array["factors"]["model"]}
    every = [*array["engines"].values(), *array["over_budget"].values()]
    assert len(meetings(every, 2)) == array["allowed"] > len(meetings(array["engines"].values(), 2))


@pytest.mark.long
def test_a_feature_that_the_platforms_checks_refuse_costs_no_start(tmp_path):
    refusing = VENDOR.but(feature_dtypes={"speculation": [], "pipeline": []})
    plan = plans.collected(tmp_path, "-m", "combinations", on=refusing)
    assert not [name for name in plan.engines if re.search("ngram|draft|pipeline", name)]
    assert (
        "speculation=ngram"
        in plan.arrays[0]["forbidden"]["native lacks the capability speculation"]
    )


@pytest.mark.long
def test_every_rule_decides_for_some_test(default, tmp_path):
    (tmp_path / "long.txt").write_text("word " * 200)
    (tmp_path / "test_mine.py").write_text("def test_mine(engine): ...")
    llama = "--vllm-model=tiny-llama"
    others = [
        plans.collected(tmp_path, on=GPUS, ray=True),
        plans.collected(tmp_path, on=GPUS.but(hardware="cpu")),
        plans.collected(tmp_path, plugin="spyre-inference", **plans.four_cards(tmp_path)),
        plans.collected(tmp_path, llama, "--vllm-prompts=long.txt", "test_mine.py"),
        plans.collected(tmp_path, llama, "--vllm-base-url=http://127.0.0.1:9"),
        plans.collected(tmp_path, "--vllm-model=tiny:HuggingFaceTB/SmolLM2-135M-Instruct"),
    ]
    used = {reason for plan in (default, *others) for reason in plan.rules}
    rules = (*selection.FITTING_RULES, *selection.PACE_RULES)
    assert not {rule.reason for rule in rules} - used


def test_only_the_suite_names_a_test_and_only_data_a_default_model():
    package = ROOT / "vllm_spyre_tests"
    models = [entry.id for entry in files.shipped("defaults").content.models]
    # `tiny.py` defines the models that it generates.
    for path in {*package.rglob("*.py")} - {*SUITE.glob("*.py"), package / "_models/tiny.py"}:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in (n for n in nodes if isinstance(n, ast.Constant) and n not in docstrings):
            text = str(node.value)
            assert not any(model in text for model in models), path
            assert not re.search(r"\btest_[a-z]", text), path


@pytest.mark.long
def test_explain_gives_the_rule_for_each_engine(kit):
    result = kit("check", "--explain", "test_chat_without continuous", report=None)
    assert result.code == 0
    assert_shown("how-to/plan.md", 0, result.output)
    assert re.search(
        r"is slow: it runs in the last mode.*\n +on eager-continuous-tiny-llama-server\n",
        result.output,
    )
    assert (
        "does not apply: the test and the engine differ in whether they use the server"
        in result.output
    )
    assert "test_basic" not in result.output
    assert "No test's id has" in kit("check", "--explain", "test_nonsense", report=None).output


@pytest.mark.parametrize(
    "option", ["--strength=0", "--strength=4", "--max-starts=0", "--strength=x"]
)
def test_a_bad_strength_or_budget_is_refused(kit, option):
    result = kit("check", option, report=None)
    assert (result.code, option.partition("=")[0] in result.output) == (4, True)


@pytest.mark.long
@pytest.mark.skipif(
    not installed_version("vllm-spyre"), reason="it runs engines of the default stack"
)
def test_the_report_counts_only_the_pairs_that_met(warm):
    engine = ("--model", "tiny-llama", "--mode", "continuous", "--max-starts", "7")
    result = warm("check", *engine, "-m", "e2e", "-k", "test_combination and not server")
    assert result.code == 0
    (found,) = result.report["combinations"]
    groups = [{*found[name]} for name in ("covered", "not_shown", "left_by_the_budget")]
    assert all(groups)
    assert sum(map(len, groups)) == len(set().union(*groups)) == found["allowed"]
    assert not [pair for pair in found["covered"] if "interface=server" in pair]
    assert f"{len(found['covered'])} of {found['allowed']} allowed pairs met" in result.output
    warm("judge", "report", report="judged")
    judged = json.loads((warm.folder / "judged/report.json").read_text())
    assert judged["combinations"] == [found]


@pytest.mark.parametrize("sizes", [(3,), (2, 3), (4, 3, 3, 2)])
def test_pairwise_holds_every_pair(sizes):
    dimensions = {f"d{n}": [*"abcd"[:size]] for n, size in enumerate(sizes)}
    every = [
        dict(zip(dimensions, row, strict=True)) for row in itertools.product(*dimensions.values())
    ]
    for strength in (1, 2):
        assert meetings(pairwise(dimensions), strength) == meetings(every, strength)


@pytest.mark.parametrize("seed", range(5))
def test_thinning_keeps_every_pair_with_fewer_and_cheaper_rows(seed):
    factors = {"workers": "12", "a": "xyz", "b": "xyz", "c": "xy"}
    every = [dict(zip(factors, row, strict=True)) for row in itertools.product(*factors.values())]

    def held_by(row):
        return (
            set()
            if (row["a"], row["b"], row["c"]) == ("y", "y", "y")
            else covering.meetings_in(row, 2)
        )

    given, *rows = random.Random(seed).sample([*filter(held_by, every)], 25)
    cheapest = {name: values[0] for name, values in factors.items()}
    thin = thinning.thinned(rows, [given], held_by, cheapest, costly=["workers"])
    assert all(map(held_by, thin))
    assert meetings([given, *thin], 2) >= meetings([given, *rows], 2)
    assert len(thin) <= 10  # `a` and `b` have 9 pairs
    assert sum(row["workers"] == "2" for row in thin) <= 4  # and each of them has 3 values
