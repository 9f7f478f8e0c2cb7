"""What each generated page of the reference is made of.

A docstring that is named here is read by the kit's users. What only a reader of the code needs
belongs in a comment under it, or in `_FOR_READERS_OF_THE_CODE`.
"""

import argparse
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from docs.generate.code import ROOT, find, text_of, without
from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._cli.main import parser
from vllm_spyre_tests._config import files
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge import registry
from vllm_spyre_tests._pytest.collection import MARKERS
from vllm_spyre_tests._records.known_failures import KnownFailure, Shows, Where
from vllm_spyre_tests._records.support import MATRIX_ROWS

FOLDER = ROOT / "docs" / "reference"
WARNING = "<!-- Generated from the code by `python -m docs.generate`. Edit the docstrings. -->"
_TERMS = "[Terms](terms.md) explains the kit's own words."
_MARKERS_OF_THE_SUITE = {
    *("vllm_bare", "vllm_layouts", "vllm_promises", "vllm_last_mode", "vllm_spare", "vllm_mixed"),
    *("vllm_order", "vllm_experts", "vllm_requires", "experts", "second_of_its_type"),
}
"""The kit plans its own suite with these markers, and a user has no need to write them."""
_FOR_READERS_OF_THE_CODE = {
    "_judge.checks.draws": ["Each statistical test"],
    "_judge.checks.text": ["An unfinished last character"],
    "_judge.directions": [
        "**What is gathered.**",
        "**The limit.**",
        "**The location.**",
        "**The cost.**",
    ],
    "_judge.location": ["In 16 bits a small fault"],
    "_report.causes": ["Failed starts, crashes"],
    "_report.tally": ["The tally sums up"],
    "_triage.triage": ["To locate a fault"],
    "suite.test_startup": ["These tests use the"],
}
"""The manual leaves out the paragraphs of these docstrings that begin with these words."""


def pages() -> dict[str, str]:
    made = {
        "commands.md": ("Commands", _commands()),
        "tests.md": ("Tests and markers", _tests()),
        "checks.md": ("Checks and limits", _checks()),
        "known-failures.md": ("Known failures", _known_failures()),
        "models.md": ("Models", _models()),
        "backends.md": ("Backends", _backends()),
        "reports.md": ("Reports", _reports()),
    }
    return {
        name: "\n\n".join([WARNING, f"# {title}", *filter(None, parts)]) + "\n"
        for name, (title, parts) in made.items()
    }


def _text(path: str) -> str:
    return without(text_of(path), _FOR_READERS_OF_THE_CODE.get(path, ()))


def section(title: str, *paths: str) -> str:
    """Put the docstrings of these modules or classes under one heading."""
    return "\n\n".join([f"## {title}", *map(_text, paths)])


def _table(heads: tuple[str, str], rows: Iterable[tuple[str, str]]) -> str:
    """Make a table of names and their descriptions, each of which becomes one line."""
    lines = [f"| `{name}` | {' '.join(text.split())} |" for name, text in rows]
    return "\n".join([f"| {' | '.join(heads)} |", "|---|---|", *lines])


def _commands() -> Iterator[str]:
    (commands,) = (a for a in parser()._actions if isinstance(a, argparse._SubParsersAction))  # noqa: SLF001
    options = {name: _options_of(command) for name, command in commands.choices.items()}
    uses = Counter(option for listed in options.values() for option in listed)
    shared = [option for option, count in uses.items() if count > 1]
    yield f"Run a command as `vllm-spyre-tests COMMAND`. {_TERMS}"
    yield _table(("Command", "Purpose"), ((n, c.description) for n, c in commands.choices.items()))
    yield "## Shared options\n\nEach command's section says which of these it takes."
    yield _table(("Option", "Meaning"), shared)
    for name, listed in options.items():
        yield section(f"`{name}`", f"_cli.{name}")
        if own := [option for option in listed if option not in shared]:
            yield _table(("Option", "Meaning"), own)
        if taken := [f"`{words.split()[0]}`" for words, text in listed if (words, text) in shared]:
            yield f"Shared options: {', '.join(taken)}."
    yield section("Exit codes", "_base.exits")
    yield section("Progress", "_pytest.progress")
    yield section("Blind spots", "_report.blind_spots")
    yield section("Order and time budget", "_plan.ordering")
    yield section("Resuming", "_session.identity")
    yield section("Watching", "_cli.watch")
    yield section("Line coverage", "_cli.line_coverage")
    yield section("Debugging", "_processes.debugger")
    yield section("Servers", "_vllm.server")


def _options_of(command: argparse.ArgumentParser) -> list[tuple[str, str]]:
    """Return each option that has a help text, as it is typed and with that text."""
    return [
        (" ".join(map(str, filter(None, [*a.option_strings[-1:], a.metavar]))), a.help)
        for a in command._actions[1:]  # noqa: SLF001
        if a.help
    ]


def _tests() -> Iterator[str]:
    yield f"This page says which tests the suite has, and which of them run where. {_TERMS}"
    yield (
        "## Markers\n\nSelect tests with `-m`, as in pytest. The markers that start with `vllm_` "
        "are for tests of your own.\n\n"
        '```sh\nvllm-spyre-tests check -m "sampling and not server"\n```'
    )
    yield _table(
        ("Marker", "Tests"), (row for row in MARKERS.items() if row[0] not in _MARKERS_OF_THE_SUITE)
    )
    suite = sorted(name for name in find("suite").modules if name.startswith("test_"))
    yield "## The suite\n\nSelect a file with `-k`, as in `-k test_chunks`."
    yield _table(
        ("File", "What it shows"), ((n, _first_sentence(text_of(f"suite.{n}"))) for n in suite)
    )
    yield section("What runs by default", "_plan.selection")
    yield section("Combinations", "_plan.combinations", "_plan.factors")
    yield section("Switches", "_plan.switches", "_plan.finding_switches")
    yield section("Each engine is read back", "_session.starting")
    yield section("Refusals", "_session.refused_starts")
    yield section("Hangs", "_vllm.hangs")
    yield section("Leaks between tests", "_session.extra_requests")
    yield section("Bare starts", "suite.test_startup")
    yield section("Folder layouts", "_models.layouts")
    yield section("Compilation", "_vllm.compilations")
    yield section("The interface", "_interface", "_backends.supported")
    yield section("Ray", "_vllm.ray_cluster")
    yield section("KV transfer", "_features.kv_transfer")
    yield section("Control calls", "_vllm.control", "_session.shutdown")


def _first_sentence(text: str) -> str:
    return re.split(r"(?<=\.)\s", text, maxsplit=1)[0]


def _checks() -> Iterator[str]:
    yield (
        "Every test is judged by the same checks. A failure names what was found by its code, such "
        "as `logprob.value`, and you can look that code up here. [The verdict](../verdict.md) "
        f"explains the method. {_TERMS}"
    )
    yield "## The checks"
    for name, declared in registry.built_in(FEATURES).items():
        module = declared.function.__module__.partition(".")[2]
        own_module = module.startswith("_judge.")  # A feature's check shares its module.
        yield f"### `{name}`\n\n{_text(module if own_module else f'{module}.{name}')}"
        if declared.codes:
            yield f"Codes: {', '.join(f'`{code}`' for code in declared.codes)}."
    yield section("Codes of findings", "_records.findings")
    yield section("Limits", "_judge.limits")
    yield section("Directions", "_judge.directions")
    yield (
        "The check applies to every engine that does not compute in float32. It gathers the tokens "
        "of all the engine's tests, so a failure may rest on those of earlier tests. The "
        "failure's message says how far the part is off, and how much of that rounding explains."
    )
    yield section("The sampler", "_judge.sampler")
    yield section("Structured output", "_features.structured_output")
    yield section("Diagnosis", "_judge.diagnosis")
    yield section("Location", "_judge.location")
    yield section("Reruns and scripts", "_triage.triage")
    yield section("The reference's cache", "_reference.client")


def _known_failures() -> Iterator[str]:
    module = "_records.known_failures"
    yield text_of(module)
    records: dict[str, type[Record]] = {"An entry": KnownFailure, "Where": Where, "Shows": Shows}
    for title, record in records.items():
        yield section(title, f"{module}.{record.__name__}")
        yield _keys(record, f"{module}.{record.__name__}")
    yield section("When", "_records.conditions")
    yield (
        "## The shipped list\n\nEach entry links to a script that needs only vLLM and the plugin, "
        "and that fails for as long as the fault is there. The script's docstring gives the cause "
        "and the arguments. The model folders that it names are under `models/` in the kit's cache."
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


def _keys(record: type[Record], path: str) -> str:
    return _table(
        ("Key", "Meaning"), ((key, text_of(f"{path}.{key}")) for key in record.model_fields)
    )


def _models() -> Iterator[str]:
    yield (
        "`--model` and the [configuration](configuration.md#change-the-models) take a Hub id, a "
        f"folder, or one of the names on this page. {_TERMS}"
    )
    yield section("The tiny models", "_models.tiny")
    yield section("The zoo", "_models.zoo")
    yield section("Any architecture", "_models.by_type")
    yield section("Miniatures", "_models.miniature")
    yield section("Distinct copies", "_models.distinct")
    yield section("Files from the Hub", "_models.hub", "_models.damage")
    yield section("Mistral's format", "_models.mistral")
    yield section("Images", "_features.images")
    yield section("Adapters", "_features.lora")
    yield section("Drafters", "_models.drafters")


def _backends() -> Iterator[str]:
    yield (
        "A backend tells the kit how to run one plugin on one kind of device. Choose one with "
        f"`--backend`, or [add your own](../how-to/backend.md). {_TERMS}"
    )
    yield section("`eager` and `inductor`", "_backends.spyre")
    yield section("`sendnn`", "_backends.sendnn")
    yield section("Cards", "_backends.cards")
    yield section("Registered shapes", "_backends.registered")
    yield section("`rehearsal`", "_backends.rehearsal")
    yield section("`native`", "_backends.native")
    yield section("spyre-inference", "_backends.spyre_inference")


def _reports() -> Iterator[str]:
    yield f"Every run prints a summary, and `--report DIR` also writes it to a folder. {_TERMS}"
    yield section("The folder", "_report.folder")
    yield section("The terminal", "_report.text", "_report.causes")
    yield section("`report.json`", "_report.tally")
    yield section("Combinations", "_report.coverage")
    yield section("Versions", "_base.checkouts")
    yield section("The figures of `qualify`", "_report.qualification", "_base.intervals")
    yield section("The support matrix", "_report.support", "_report.support_files")
    yield f"The features are {', '.join(f'`{row}`' for row in MATRIX_ROWS)}."
