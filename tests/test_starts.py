"""Bare starts, switches and inspections, as far as they can be tested with no engine."""

import itertools
from xml.etree import ElementTree

import pytest

from tests import honest
from tests.kit import ONE_ENGINE
from vllm_spyre_tests import EngineFacts, Mode
from vllm_spyre_tests._base import EngineOptions
from vllm_spyre_tests._config import Options, Settings
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge import verdict_of
from vllm_spyre_tests._plan import plan, switches, switches_in, whole_plan, with_options
from vllm_spyre_tests._records import Finding, Inspection
from vllm_spyre_tests._session import inspect_sizes
from vllm_spyre_tests._vllm import engine_arguments


def spec_for(folder, mode="prefix", **options):
    settings = Settings(Options(backend=["eager"], model=["tiny-narrow"], mode=[mode]), folder)
    return with_options(plan(settings, FEATURES)[0], EngineOptions(**options))


@pytest.mark.parametrize("mode", list(Mode))
def test_a_bare_engine_gets_only_its_model_and_the_flag_that_is_given(tmp_path, mode):
    spec = spec_for(tmp_path, mode, bare=True, engine_args={"max_num_seqs": 3})
    assert engine_arguments(spec).keys() == {"model", "max_num_seqs"}
    assert not [name for name in spec.environment if "WARMUP" in name or "_DT_" in name]


@pytest.mark.parametrize(
    ("context", "line", "codes"),
    [
        (2048, "", []),
        (1024, "Configurations for Spyre. max_model_len=1024", ["size.silent"]),
        (1024, "Capping max-num-seqs at 32 and max-model-len at 1024", []),
        (1024, "WARNING max_model_len is 1,024 here", []),
        (1024, "Capping max-model-len at 10240", ["size.silent"]),
        (1024, "Reducing the threads to 1024", ["size.silent"]),
        (1024, f"config: max_model_len=1024, override_config={'x' * 400}", ["size.silent"]),
    ],
)
def test_less_than_the_model_has_must_be_told(tmp_path, context, line, codes):
    found = inspect_sizes(
        spec_for(tmp_path, bare=True), EngineFacts(context=context), f"INFO {line}"
    )
    assert (found.count, [finding.code for finding in found.findings]) == (1, codes)


def test_a_log_that_is_turned_down_accuses_nobody(tmp_path):
    found = inspect_sizes(spec_for(tmp_path, bare=True), EngineFacts(context=64), "")
    assert (found.count, found.findings) == (0, ())


_WRONG = Finding(code="interface.name", message="vLLM has no x", words="x")
_KNOWN = {
    "id": "ours",
    "reason": "",
    "where": {"plugin": "p"},
    "shows": {"findings": ["interface"], "words": "x"},
    "tests": ["*"],
}


@pytest.mark.parametrize(
    ("count", "findings", "known", "expected"),
    [
        (3, [], [], "passed"),
        (0, [], [], "skipped"),
        (3, [_WRONG], [], "failed"),
        (3, [_WRONG], [_KNOWN], "known_failure"),
        (3, [_WRONG, _WRONG.but(words="y")], [_KNOWN], "failed"),
        (3, [], [_KNOWN], "failed"),
    ],
)
def test_the_verdict_on_an_inspection(tiny, count, findings, known, expected):
    inspection = Inspection(name="names", count=count, findings=findings)
    recording = honest.case(tiny, inspections=[inspection], known_failures=known)
    assert verdict_of(recording, None, FEATURES).outcome == expected


_ENVS = """
if TYPE_CHECKING:
    X_HELPED: bool = False
environment_variables: dict[str, Callable] = {
    "X_OFF": lambda: bool(int(os.getenv("X_OFF", "0"))),
    "X_ON": lambda: os.environ.get("X_ON", "1") == "1",
    "X_WORDS": lambda: os.getenv("X_WORDS", "false").lower() == "true",
    "X_HELPED": flag("X_HELPED", default=False),
    "X_CHOICE": env_with_choices("X_CHOICE", "a", ["a", "b", "c"]),
    "X_COUNT": lambda: int(os.getenv("X_COUNT", "4")),
    "X_FIXED": lambda: False,
    "X_CACHE_DIR": lambda: os.getenv("X_CACHE_DIR", "/tmp"),
    "X_USE_DEVICE": lambda: bool(int(os.getenv("X_USE_DEVICE", "0"))),
    "X_HOST": env_with_choices("X_HOST", "a", ["a", "b"]),
    "X_SEND_TELEMETRY": lambda: bool(int(os.getenv("X_SEND_TELEMETRY", "0"))),
}
"""


def test_values_are_inferred_but_never_for_a_place_or_a_device(tmp_path):
    (tmp_path / "envs.py").write_text(_ENVS)
    found = switches_in([tmp_path / "envs.py"])
    assert len(found) == 10
    assert {name: values for name, values in found.items() if values} == {
        "X_OFF": ("1",),
        "X_ON": ("0",),
        "X_WORDS": ("true",),
        "X_HELPED": ("1",),
        "X_CHOICE": ("b", "c"),
    }


_OTHER_STYLES = """
if TYPE_CHECKING:
    X_ROUTE: str = "ring"
def route():
    choices = {"ring", "tree"}
    return check(os.environ.get("X_ROUTE"), choices)
settings = {
    **vllm_envs,
    "X_ROUTE": route,
    "X_ALIAS": lambda: os.environ.get("X_REAL", "True").lower() in ("true", "1"),
    "X_ENABLE_PACKING": lambda: int(os.getenv("X_ENABLE_PACKING", 1)),
}
if os.environ.get("X_DIRECT", "0") == "1" or "X_PRESENT" in os.environ:
    os.environ["X_DERIVED"] = os.getenv("X_DERIVED", "0")
os.getenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1") == "1"

def configure(vllm_config):
    extra = vllm_config.additional_config or {}
    graphs = extra.get("graphs", {})
    use(extra.get("fused", True), graphs.get("enabled", False), extra["width"])
    use(extra.get("dump_tensors", False), lookup(extra, "helped"), other.get("not_one", True))
    vllm_config.additional_config["synced"] = vllm_config.additional_config.get("synced", False)
"""


def test_switches_are_found_in_any_table_in_direct_reads_and_in_additional_config(tmp_path):
    (tmp_path / "acme_settings.py").write_text(_OTHER_STYLES)
    assert switches_in([tmp_path / "acme_settings.py"]) == {
        "X_ROUTE": ("tree",),
        "X_REAL": ("0",),
        "X_ENABLE_PACKING": ("0",),
        "X_DIRECT": ("1",),
        "X_PRESENT": (),
        "additional_config.fused": (False,),
        "additional_config.graphs": (),
        "additional_config.graphs.enabled": (True,),
        "additional_config.width": (),
        "additional_config.dump_tensors": (),
        "additional_config.helped": (),
    }


def test_a_key_of_additional_config_is_turned_beside_the_users_own(tmp_path, monkeypatch):
    found = {"additional_config.graphs.enabled": (True,), "additional_config.mine": (True,)}
    monkeypatch.setattr(switches, "switches_of", lambda _: found)
    spec = spec_for(tmp_path, engine_args={"additional_config": {"mine": False}})
    turns = [turn for turn in switches.turns(spec) if turn.switch in found]
    turned = with_options(spec, EngineOptions(**switches.options_for(turns)))
    assert turned.engine_args["additional_config"] == {"mine": False, "graphs": {"enabled": True}}
    refused = switches.without_switch(turned, "additional_config.graphs.enabled")
    assert refused.engine_args["additional_config"] == {"mine": False, "graphs": {}}


def test_few_engines_cover_every_pair_of_switches_that_have_no_known_failure(tmp_path):
    spec = spec_for(tmp_path)
    rows = [set(options.may_refuse) for options in switches.engines(spec, "pairwise")]
    names = set().union(*rows)
    left_out = {turn.switch for turn in switches.turns(spec)} - names
    assert left_out == {"scheduling_policy", "long_prefill_token_threshold"}
    assert len(rows) < len(names)
    for first, second in itertools.permutations(names, 2):
        assert {second in row for row in rows if first in row} == {True, False}


def test_a_variable_that_the_user_has_set_stays(tmp_path, monkeypatch):
    name = "VLLM_SPYRE_CP_INTERLEAVE_STEPS"
    assert name in {turn.switch for turn in switches.turns(spec_for(tmp_path))}
    monkeypatch.setenv(name, "1")
    assert name not in {turn.switch for turn in switches.turns(spec_for(tmp_path))}


@pytest.mark.parametrize(
    "options", [{"backend": ["eager"]}, {"model": ["tiny-narrow"]}, {"mode": ["prefix"]}]
)
def test_a_run_that_chooses_gets_no_rehearsal(tmp_path, options):
    settings = Settings(Options(**options), tmp_path)
    targets, _ = whole_plan(plan(settings, FEATURES), settings)
    assert {target.backend.name for target in targets} == {"eager"}


@pytest.mark.long
def test_coverage_has_the_lines_of_a_servers_engine_and_none_that_nothing_ran(kit):
    result = kit("check", *ONE_ENGINE, "--cov", "-k", "test_truncated_prompts_over_http", "-n0")
    assert result.code == 0
    rates = {
        entry.get("filename").rpartition("vllm_spyre/")[2]: float(entry.get("line-rate"))
        for entry in ElementTree.parse(kit.folder / "coverage.xml").iter("class")
    }
    assert 0.3 < rates["v1/worker/spyre_model_runner.py"] < 0.8
    assert rates["config/model_matcher.py"] == 0
    assert "VLLM_SPYRE_PERF_METRIC_LOGGING_ENABLED" in result.report["switches_not_turned"]
    assert "VLLM_SPYRE_USE_CB" not in result.report["switches_not_turned"]
