"""`replay` runs [scenario files](configuration.md#scenario-files) and stored transcripts again, and
judges them as tests of the suite.

```sh
vllm-spyre-tests replay report/repro/*.json
```

Such a file may set the engine's variables and arguments, so read one from a stranger as you would a
script.

With `--bisect`, the exit codes are those that `git bisect run` expects:

- 0: The file passes.
- 1: It fails as it did when it was saved.
- 125, which skips the commit: It fails in another way, does not start or checks nothing, or the
  commit's requirements exclude the installed vLLM.
- 128, which ends the search: The file cannot be read.
"""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from vllm_spyre_tests._base import exits, files
from vllm_spyre_tests._base.checkouts import unmet_requirement
from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.log import escape_for_terminal, log
from vllm_spyre_tests._base.options import digest
from vllm_spyre_tests._cli import check
from vllm_spyre_tests._cli.common import settings_from
from vllm_spyre_tests._config.files import path_from
from vllm_spyre_tests._plan.selection import SCENARIOS_MARKER
from vllm_spyre_tests._pytest.options import OPTIONS
from vllm_spyre_tests._records.findings import NOT_STARTED, family_of
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.scenarios import Scenario, one_after_another
from vllm_spyre_tests._report.ownership import transcripts_in


def run(arguments: argparse.Namespace) -> int:
    try:
        paths = [_as_a_scenario(path_from(name, Path.cwd())) for name in arguments.files]
        scenarios = [files.load(Scenario, path, "scenario") for path in paths]
        options = _options(arguments, paths, scenarios)
    except UsageError as error:
        if not arguments.bisect:
            raise
        print(f"ERROR: {escape_for_terminal(str(error))}", file=sys.stderr)
        return exits.BISECT_STOPS  # no other commit would fare better
    return _bisect(options, scenarios) if arguments.bisect else check.run(options)


def _options(
    arguments: argparse.Namespace, paths: Sequence[Path], scenarios: Sequence[Scenario]
) -> argparse.Namespace:
    """Build the options of `check`. The files supply what the command line leaves open."""
    given = dict.fromkeys(name.replace("-", "_") for name in OPTIONS) | vars(arguments)
    # With `--backend`, the files' dtype is dropped along with their backend.
    for key in ("model", "mode", *(() if arguments.backend else ("backend", "dtype"))):
        given[key] = given[key] or sorted(
            {str(value) for s in scenarios if (value := getattr(s, key))}
        )
    if not given["model"]:
        raise UsageError(f"{paths[0]} names no model, and token ids need one. Give --model")
    # Tests marked slow or full_model run only if `-m` names the marker.
    selection = ["-k", SCENARIOS_MARKER, "-m", "slow or full_model or e2e"]
    given |= {
        "scenario": list(map(str, paths)),
        "watch": False,
        "cov": False,
        "rest": [*selection, *arguments.rest],
    }
    return argparse.Namespace(**given)


def _as_a_scenario(path: Path) -> Path:
    """Return a scenario file. A transcript is converted in the cache, so its test can be rerun."""
    fields = {}
    with contextlib.suppress(UsageError):  # loading it as a scenario reports the error
        fields = files.read_object(path, "transcript")
    if not {"id", "shapes"} <= fields.keys():  # a stored transcript has both
        return path
    recording = files.load(Recording, path, "transcript")
    if recording.weights and recording.weights.kind != "decoder":
        raise UsageError(f"{path}: only a decoder's transcript can be replayed")
    if not (requests := one_after_another(t.requests for t in recording.transcripts)):
        raise UsageError(f"{path}: this test ran no request")
    scenario = recording.scenario(requests)
    converted = files.cache_folder("replays") / digest(scenario.compact()) / path.name
    files.save(scenario, converted)
    return converted


def _bisect(options: argparse.Namespace, scenarios: Sequence[Scenario]) -> int:
    """Return an exit code for `git bisect run`.

    A commit is bad only if it fails as the files did, and good only if everything passes.
    """
    # A family has the kinds of failure that one fault may show as, such as wrong tokens or
    # logprobs.
    wanted = {family_of(scenario.fails_with) for scenario in scenarios}
    with tempfile.TemporaryDirectory() as spare:
        options.report = options.report or spare
        try:
            for backend in () if options.base_url else settings_from(options).backends:
                if unmet := unmet_requirement(backend.plugin):
                    raise UsageError(unmet)
            code = check.run(options)
        except UsageError as error:  # such as a plugin that does not load
            log.info(f"this commit cannot be tested: {error}")
            return exits.BISECT_SKIPS
        stored = transcripts_in(path_from(options.report, Path.cwd())) if code else []
        kinds = {files.load(Recording, path, "transcript").failed_with for path in stored} - {""}
    if code == exits.PASSED:
        return exits.PASSED
    if code == exits.INCOMPLETE and not kinds:  # the run was interrupted
        return exits.BISECT_STOPS
    # A file that names no failure ("") accepts any, as long as the engine started.
    if wanted & {*map(family_of, kinds)} or ("" in wanted and kinds - {*NOT_STARTED}):
        return exits.FAILED
    log.info("this commit fails in another way, or checks nothing")
    return exits.BISECT_SKIPS
