"""What each page of the reference is made of."""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterator

import vllm_spyre_tests
from docs.generate.code import ROOT, described, fields, find, members, section, text_of
from vllm_spyre_tests._cli.main import parser
from vllm_spyre_tests._config import files
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge import registry
from vllm_spyre_tests._pytest.collection import MARKERS
from vllm_spyre_tests._records.known_failures import KnownFailure
from vllm_spyre_tests._records.support import MATRIX_ROWS

FOLDER = ROOT / "docs" / "reference"
_WARNING = "<!-- Generated from the code by `python -m docs.generate`. Edit the docstrings. -->"


def pages() -> dict[str, str]:
    made = {
        "commands.md": ("Commands", _commands()),
        "configuration.md": ("Configuration", _configuration()),
        "tests.md": ("Tests and markers", _tests()),
        "checks.md": ("Checks and limits", _checks()),
        "known-failures.md": ("Known failures", _known_failures()),
        "models.md": ("Models", _models()),
        "backends.md": ("Backends", _backends()),
        "reports.md": ("Reports", _reports()),
        "api.md": ("The public API", _api()),
    }
    return {
        name: "\n\n".join([_WARNING, f"# {title}", *filter(None, parts)]) + "\n"
        for name, (title, parts) in made.items()
    }


def _commands() -> Iterator[str]:
    (commands,) = (a for a in parser()._actions if isinstance(a, argparse._SubParsersAction))  # noqa: SLF001
    for name, command in commands.choices.items():
        yield section(f"`{name}`", f"_cli.{name}")
        lines = []
        for action in command._actions[1:]:  # noqa: SLF001
            words = " ".join(filter(None, [*action.option_strings[-1:], action.metavar]))
            lines.append(f"- `{words}`" + (f": {action.help}" if action.help else ""))
        yield "\n".join(lines)
    yield section("Exit codes", "_base.exits")
    yield section("Blind spots", "_report.blind_spots")
    yield section("Order and time budget", "_plan.ordering")
    yield section("Resuming", "_session.identity")
    yield section("Watching", "_cli.watch")
    yield section("Line coverage", "_cli.line_coverage")
    yield section("Debugging", "_processes.debugger")
    yield section("Servers", "_vllm.server")


def _configuration() -> Iterator[str]:
    schema = "_config.schema"
    yield section("The file", "_config.files", f"{schema}.ConfigFile")
    yield section("A model", f"{schema}.ModelEntry", f"{schema}.ModelSettings")
    yield section("Hardware", "_config.models", f"{schema}.Hardware")
    yield section("Shapes", "_base.terms.Shapes")
    yield section("Tolerance", "_base.terms.Tolerance")
    yield section("Limits for a release", "_records.measurements.ReleaseLimits")
    yield section("Time-outs", f"{schema}.Timeouts")
    yield section("Environment", "_config.settings")
    yield section("Prompt files", "_config.prompt_files")
    yield section("Scenario files", "_records.scenarios.Scenario", "_session.scenario_fit")
    yield section("Secrets", "_base.secrets")
    yield section("Encodings and sizes", "_base.files")
    defaults = (ROOT / "vllm_spyre_tests/_config/defaults.toml").read_text("utf-8")
    yield f"## The defaults\n\n```toml\n{defaults}```"


def _tests() -> Iterator[str]:
    yield "## Markers\n\n" + "\n".join(f"- `{name}`: {text}" for name, text in MARKERS.items())
    suite = sorted(name for name in find("suite").modules if name.startswith("test_"))
    yield "## The suite\n\n" + "\n".join(
        f"- `{n}`: {_first_paragraph(text_of(f'suite.{n}'))}" for n in suite
    )
    yield section("What runs by default", "_plan.selection")
    yield section("Combinations", "_plan.combinations", "_plan.factors")
    yield section("Each engine is read back", "_session.starting")
    yield section("Refusals", "_session.refused_starts")
    yield section("Leaks between tests", "_session.extra_requests")
    yield section("Bare starts", "suite.test_startup")
    yield section("Folder layouts", "_models.layouts")
    yield section("Reasoning and tool calls", "_features.reasoning")
    yield section("Switches", "_plan.switches", "_plan.finding_switches")
    yield section("Compilation", "_vllm.compilations")
    yield section("The interface", "_interface", "_backends.supported")
    yield section("Ray", "_vllm.ray_cluster")
    yield section("KV transfer", "_features.kv_transfer")
    yield section("Control calls", "_vllm.control", "_session.shutdown")


def _first_paragraph(text: str) -> str:
    return " ".join(text.partition("\n\n")[0].split())


def _checks() -> Iterator[str]:
    yield "## The checks"
    for name, declared in registry.built_in(FEATURES).items():
        module = declared.function.__module__.partition(".")[2]
        own_module = module.startswith("_judge.")  # A feature's check shares its module.
        yield f"### `{name}`\n\n{text_of(module if own_module else f'{module}.{name}')}"
        if declared.codes:
            yield f"Codes: {', '.join(f'`{code}`' for code in declared.codes)}."
    yield section("Codes of findings", "_records.findings")
    yield section("Limits", "_judge.limits")
    yield section("Directions", "_judge.directions")
    yield section("The sampler", "_judge.sampler", "_features.structured_output")
    yield section("Diagnosis", "_judge.diagnosis")
    yield section("Location", "_judge.location")
    yield section("Reruns and scripts", "_triage.triage")
    yield section("The reference's cache", "_reference.client")


def _known_failures() -> Iterator[str]:
    module = "_records.known_failures"
    yield text_of(module)
    yield "## An entry\n\n" + members(find(f"{module}.KnownFailure"), functions=False)
    for name in ("Where", "Shows"):
        yield f"## {name}\n\n{text_of(f'{module}.{name}')}"
        yield members(find(f"{module}.{name}"), functions=False)
    yield section("When", "_records.conditions")
    yield (
        "## The shipped list\n\nEach script needs only vLLM and the plugin, and fails for as long as "
        "the fault is there. Its docstring has the cause and its arguments. The folders that it "
        "names are under `models/` in the kit's cache."
    )
    scripts = {p.name: p.read_text("utf-8") for p in sorted(FOLDER.parent.glob("scripts/*.*"))}
    by_package = defaultdict[str, dict[str, KnownFailure]](dict)
    for known in files.shipped("known_failures").content.known_failures:
        package = f"{known.where.plugin} {known.where.versions.removeprefix('==')}"
        by_package[package].setdefault(known.id, known)
    for package, entries in sorted(by_package.items()):
        lines = []
        for name, known in entries.items():
            own = (s for s, text in scripts.items() if re.search(rf"`{name}`", text))
            links = " ".join(f"[{script}](../scripts/{script})" for script in own)
            lines.append(f"- `{name}`: {known.reason} {links}")
        yield f"### {package}\n\n" + "\n".join(lines)


def _models() -> Iterator[str]:
    yield section("The tiny models", "_models.tiny")
    yield section("The zoo", "_models.zoo")
    yield section("Any architecture", "_models.by_type", "_models.sensitivity")
    yield section("Miniatures", "_models.miniature")
    yield section("Distinct copies", "_models.distinct")
    yield section("Files from the Hub", "_models.hub", "_models.damage")
    yield section("Mistral's format", "_models.mistral")
    yield section("Images", "_features.images")
    yield section("Adapters", "_features.lora")
    yield section("Drafters", "_models.drafters")


def _backends() -> Iterator[str]:
    yield section("`eager` and `inductor`", "_backends.spyre")
    yield section("`sendnn`", "_backends.sendnn")
    yield section("Cards", "_backends.cards")
    yield section("Registered shapes", "_backends.registered")
    yield section("`rehearsal`", "_backends.rehearsal")
    yield section("`native`", "_backends.native")
    yield section("spyre-inference", "_backends.spyre_inference")


def _reports() -> Iterator[str]:
    yield section("The folder", "_report.folder")
    yield section("`report.json`", "_report.tally")
    yield section("The figures of `qualify`", "_report.qualification", "_judge.measuring")
    yield section("Intervals", "_base.intervals")
    yield section("Versions", "_base.checkouts")
    yield section("Combinations", "_report.coverage")
    yield section("The terminal", "_report.text", "_report.causes")
    yield section("The support matrix", "_report.support", "_report.support_files")
    yield f"Its features are {', '.join(f'`{row}`' for row in MATRIX_ROWS)}."


def _api() -> Iterator[str]:
    yield (
        "These names are in `vllm_spyre_tests`. A test gets the fixtures `engine` and `prompts` from "
        "`vllm_spyre_tests.plugin`. Modules that start with an underscore may change."
    )
    for name in dir(vllm_spyre_tests):
        yield f"## `{name}`"
        found = find(name)
        is_request = name == "Request"  # Its methods and properties are for the kit's own use.
        yield f"{text_of(name)}\n\n{fields(found)}" if is_request else described(found)
        if name == "Backend":
            *optional, core = found.mro()
            yield from (f"### {part.name}\n\n{described(part)}" for part in (core, *optional))
    yield section("Declaring a check", "_judge.registry")
    yield section(
        "The marker `vllm_engine`", "_pytest.engine_marker", "_base.options.EngineOptions"
    )
    yield section("`hf_runner` and `vllm_runner`", "_session.runners")
    yield section(
        "`vllm_spyre_tests.compat`",
        "compat",
        "compat.check_outputs_equal",
        "compat.check_logprobs_close",
    )
