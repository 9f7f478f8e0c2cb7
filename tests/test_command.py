"""The command line: selection, exit codes, and pytest's own options."""

import re
import shlex
import shutil
import xml.etree.ElementTree as ET

import pytest

from tests.kit import HEADER, OFFLINE, ONE_ENGINE
from vllm_spyre_tests._cli import main
from vllm_spyre_tests._models import locate

BASIC = ("-m", "basic")


@pytest.mark.long
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["chek"], "'check'"),
        (["check", "--mode", "statik"], "'static'"),
        (["check", "--model", "tiny-lama"], "tiny-lama"),
        (["check", "--config", "absent.toml"], "absent.toml"),
        (["check", "--record-only", "--model", "tiny-llama"], "--report"),
        (["check", "--base-url", "http://user:secret@127.0.0.1:1"], "VLLM_API_KEY"),
        (["check", "--resume", *ONE_ENGINE], "--report"),
        (["check", "--resume", *ONE_ENGINE, "--report", "absent"], "no run to resume"),
        (["check", "--budget", "0"], "positive number"),
        (["fuzz", "--minutes", "-1"], "positive number"),
        (["judge", "."], "transcripts"),
        (["replay", "absent.json"], "absent.json"),
    ],
)
def test_bad_usage_exits_4_without_a_traceback(kit, arguments, words):
    result = kit(*arguments, report=None, HF_HUB_OFFLINE="1", PYTEST_ADDOPTS="-v")
    assert result.code == 4
    assert words in result.output
    assert not any(word in result.output for word in ("Traceback", "starting", "secret"))


@pytest.mark.parametrize("selection", [["-m", "spyre"], ["--backend", "sendnn"]])
def test_nothing_checked_is_not_green(warm, selection):
    result = warm("check", *ONE_ENGINE, *selection, AIU_WORLD_SIZE="0")
    assert result.code == 5
    assert "nothing was checked" in result.output.lower()


@pytest.mark.long
def test_markers_and_default_selection(kit):
    def collected(*arguments):
        return [
            line
            for line in kit("check", "--co", *arguments, report=None).output.splitlines()
            if "::" in line
        ]

    default = collected()
    assert len([line for line in default if "SmolLM2" in line]) == 1
    assert not any("bart-large" in line for line in default)
    assert len(collected("-m", "basic and cb and cpu and decoder and e2e")) == 1
    assert all("tp2" in line for line in collected("-m", "multi"))
    assert any("bart-large" in line for line in collected("-m", "slow"))

    def kinds(lines):
        """The file is the kind of promise."""
        found = (re.match(r"(\w+)\.py.*\[eager-(\w+)-tiny-llama[]-]", line) for line in lines)
        return {match.groups() for match in found if match}

    named = collected("--model", "tiny-llama")
    of_starts = {(f"test_{kind}", "prefix") for kind in ("layouts", "compilation", "distinct")}
    assert kinds(default) - kinds(named) == of_starts
    one_switch = [line for line in collected("-m", "switches") if "test_one_switch" in line]
    assert one_switch
    assert not {*one_switch} & {*collected("-m", "not (startup or switches) or decoder")}
    last = "test_sampling.py::test_setting[eager-chunked-tiny-llama-top_k-last]"
    assert (last in default, last in named, last in collected("-m", "slow")) == (False, True, True)


@pytest.mark.long
def test_doctor_says_where_each_setting_came_from(kit):
    kit.write("vllm-spyre-tests.toml", 'hardware.cpu.override."tiny-llama".liveness_only = true')
    result = kit("doctor")
    assert "liveness_only = True" in result.output
    assert "vllm-spyre-tests.toml [hardware.cpu] override" in result.output
    assert "vllm-spyre 1.10.0" in result.output
    assert kit("doctor", "--backend", "sendnn", AIU_WORLD_SIZE="0").code == 1


def test_doctor_shows_the_plan_without_the_network(kit):
    kit.write("vllm-spyre-tests.toml", 'models = [{ id = "tiny-llama", tests = "basic" }]')
    result = kit("doctor", "--mode", "static,prefix")
    assert "2 engine(s) to start, for 2 test(s)" in result.output
    assert "eager-prefix-tiny-llama: 1 test(s)" in result.output
    result = kit("doctor", "--model", "nobody/absent", HF_ENDPOINT="http://127.0.0.1:1")
    assert "not known from what is on this machine" in result.output
    assert "HF_HUB_OFFLINE is set" in result.output


def test_doctor_does_not_miss_a_model_that_the_kit_generates(kit, capsys, monkeypatch):
    monkeypatch.chdir(kit.folder)
    monkeypatch.setattr("vllm_spyre_tests._cli.doctor._plan", lambda _: iter(()))
    monkeypatch.setattr("vllm_spyre_tests._models.hub.offline", lambda: True)
    monkeypatch.setattr("vllm_spyre_tests._models.generated.is_made", lambda _: False)
    assert main.main(["doctor", "--model", "tiny-gpt2"]) == 0
    assert "generated when it is needed" in capsys.readouterr().out


@pytest.mark.long
def test_eager_is_held_to_float32_on_a_bfloat16_checkpoint(warm):
    """Also with an unreachable Hub, a cache that cannot be written, and a loose job limit."""
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    locate.fetch(model, None, None)
    env = {"VLLM_SPYRE_TEST_ABS_TOL": "0.5", "HF_ENDPOINT": "http://127.0.0.1:1"}
    env |= {
        "VLLM_SPYRE_TESTS_CACHE": str(warm.write("file", "") / "cache"),
        "TMPDIR": str(warm.folder),
    }
    result = warm("check", "--model", model, "--mode", "static", *BASIC, "--junitxml=j.xml", **env)
    (case,) = result.report["cases"]
    assert (result.code, case["tolerance"], case["tokens_checked"]) == (0, 1e-3, 80)
    assert [s["engine"]["dtype"] for s in result.report["settings"].values()] == ["bfloat16"]
    assert result.report["versions"]["plugin_path"].endswith("vllm_spyre")
    properties = {
        p.get("name"): p.get("value") for p in ET.parse(warm.folder / "j.xml").iter("property")
    }
    assert (properties["tokens_checked"], properties["tolerance"]) == ("80", "0.001")
    assert "INFO" not in result.output


def test_another_mode_than_the_one_asked_for_fails(warm):
    warm.write(
        "vllm-spyre-tests.toml",
        'models = [{ id = "tiny-llama", engine_args.enable_prefix_caching = true }]',
    )
    result = warm("check", "--mode", "chunked", *BASIC)
    assert result.code == 1
    assert "chunked was asked for, and prefix ran" in result.output


@pytest.mark.long
@pytest.mark.parametrize(
    "how",
    [["-n", "2"], ["-d", "--tx", "2*popen"], ["--forked"], ["--import-mode=importlib", "-n0"]],
    ids=" ".join,
)
def test_scale_out_gives_one_whole_report(warm, how):
    modes = ("--mode", "static", "--mode", "continuous")
    result = warm(
        "check", "--model", "tiny-llama", *modes, "-k", "one_request or no_logprobs", "-v", *how
    )
    assert (result.code, result.report["summary"]["passed"]) == (0, 4)
    assert len(list(result.folder.glob("transcripts/*.json"))) == 4
    assert result.output.count("starting eager") == (4 if how == ["--forked"] else 2)


@pytest.mark.long
def test_known_failures_runxfail_last_failed_and_the_rerun_command(warm):
    selection = (
        *ONE_ENGINE,
        "-k",
        "allowed_token_ids-alone or allowed_token_ids-last or one_request",
    )
    result = warm("check", *selection)
    assert (result.code, result.report["summary"]["known_failures"]) == (0, 2)
    result = warm("check", *selection, "--runxfail", "-x")
    assert (result.code, [*result.outcomes.values()]) == (1, ["passed", "failed"])
    rerun = shlex.split(result.report["cases"][1]["message"].rpartition("rerun: ")[2])
    assert [*warm(*rerun[1:], "--runxfail").outcomes.values()] == ["failed"]
    assert [*warm("check", *selection, "--runxfail", "--lf").outcomes.values()] == ["failed"]
    assert len(list(result.folder.glob("earlier/*/report.json"))) == 3


@pytest.mark.long
def test_exit_first_under_xdist_exits_with_1(warm):
    assert (
        warm("check", *ONE_ENGINE, "-k", "allowed_token_ids", "--runxfail", "-x", "-n2").code == 1
    )


@pytest.mark.long
def test_own_prompts_scenarios_and_liveness(warm):
    warm.write("my prompts.txt", "One\r\n\r\n" + "Two " * 150)
    warm.write("regressions/first.json", '{"format": 1, "requests": [{"prompt": [1, 2, 3]}]}')
    warm.write(
        "vllm-spyre-tests.toml", 'scenarios = "regressions"\nhardware.cpu.liveness_only = true'
    )
    result = warm(
        "check", *ONE_ENGINE, "--prompts", "my prompts.txt", "-k", "own_prompts or scenario"
    )
    assert (result.code, len(result.outcomes)) == (0, 2)
    assert "NOT COMPARED" in result.output


def test_small_shapes_and_a_missing_capability_skip(warm):
    requests = '[{"prompt": [1], "constraint": {"regex": "a"}}]'
    scenario = warm.write("bound.json", f'{{"format": 1, "requests": {requests}}}')
    warm.write("vllm-spyre-tests.toml", "hardware.cpu.shapes.context = 128")
    result = warm("check", *ONE_ENGINE, "--scenario", scenario, "-k", "scenario or are_reused")
    assert [*result.outcomes.values()] == ["skipped"] * 2


@pytest.mark.long
def test_fuzz_covers_every_mode_of_the_first_model(warm):
    warm.write("vllm-spyre-tests.toml", 'models = ["tiny-granite"]')
    result = warm("fuzz", "--mode", "static,continuous", "--minutes", "0.001", "--seed", "1")
    *engines, (drawn, _) = [(case["model"], case["mode"]) for case in result.report["cases"]]
    assert result.code == 0
    assert engines == [("tiny-granite", "static"), *[("tiny-granite", "continuous")] * 4]
    assert re.fullmatch(r"distinct\d+-but-head_dim:tiny-granite", drawn)


def test_a_test_of_ones_own_is_judged_even_if_it_forgets_to_ask(warm):
    other = shutil.copytree(locate.on_disk("tiny-granite", None, None), warm.folder / "other")
    test = warm.write(
        "test_mine.py",
        HEADER + "def test_it(engine, prompts): engine.run([Request(prompts.of_length(5))])",
    )
    assert warm("check", *ONE_ENGINE, *OFFLINE, test).code == 0
    entry = f'{{ id = "tiny-llama", reference = "{other}", tolerance.logprob = 0.1 }}'
    warm.write("vllm-spyre-tests.toml", f"models = [{entry}]")
    result = warm("check", *ONE_ENGINE, *OFFLINE, test)
    assert result.code == 1
    assert "set by the user" in result.output
