"""The tally sums up the verdicts of a run. It keeps the tests' entries in a file, so that its
memory stays flat.

A run is `complete` only if it reached its end with a case (a test's result) for every planned test.
`left` has the ids of those without one. `blind_spots` lists what should have been checked and could
not be seen. `summary` has `passed`, `failed`, `skipped`, `inconclusive`, `known_failures` and
`tokens_checked`. An inconclusive test never met the situation that it tests. Its outcome is
`skipped`, and the summary's `skipped` includes it.

Each case has these keys. An *error* is a measured difference from Hugging Face.

- `id`, `backend`, `model` and `plugin` say what ran. `mode` is how the engine batched, and `variant`
  is the rest of the engine's id, such as `tp2-mp-server`.
- `outcome` is `passed`, `failed`, `skipped` or `known_failure`, and `inconclusive` is a flag.
  `message` is what pytest shows, and `reason` describes the known failure or says why the test is
  inconclusive. `known_failure` is an id, and `fixed` lists the known failures that did not show.
- `checked` is `compared` with Hugging Face, `inspected` if the test read the plugin or a log,
  `liveness` if the engine only had to answer, `recorded` under `--record-only`, or `nothing`.
  `tokens_checked` counts the compared tokens, which for pooling are the input's.
- `max_error` and `mean_error` are over those tokens. `limits` has every limit in force, and
  `tolerance` is the one of them that goes with `max_error`.
- `codes` name what was found wrong, such as `logprob.value`. `findings` has the parts before the dot.
- `diagnosis` names the part of the engine at fault. `location` is null, or such as
  `{"layer": 0, "part": "attention", "position": 257}`. Its `layer` is null outside the layers, and
  its `position` is null if it was found from logprobs alone.
- Each of the `checks` has its `name`, its `answer` (`holds`, `fails` or `cannot tell`), the `tokens`
  that it could have failed, and the `share` of its limit that was used. It may have the `reason` why
  it cannot tell, and the features that the engine `ignored`.
- `unreadable` lists what the kit could not read. `smallest_fault` is the fraction by which the output
  of a typical layer's attention or MLP would have had to be scaled, to be seen in the tokens so far.

In 16 bits, rounding moves the logprobs more at some tokens than at others. If it moves a token's
three times as far as the median token's, that token's error is divided by three. `limits` then has
`noise`, the engine's measured error at the median token, and `noise_ratio`, which is `noise` over
what the number format alone gives.
"""

import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vllm_spyre_tests._records.coverage import Combinations
from vllm_spyre_tests._records.recordings import PLUGIN_MODE, Recording
from vllm_spyre_tests._records.verdicts import Verdict
from vllm_spyre_tests._report.blind_spots import BlindSpots
from vllm_spyre_tests._report.causes import Causes
from vllm_spyre_tests._report.coverage import Coverage
from vllm_spyre_tests._report.manifest import Extent
from vllm_spyre_tests._report.qualification import Decision, Qualification, worst_of
from vllm_spyre_tests._report.rows import OUTCOMES, Row
from vllm_spyre_tests._report.support import Matrix


def is_checked(verdict: Verdict) -> bool:
    """Return True if the test judged a token, or did all that can be done without a comparison."""
    if verdict.checked == "recorded":
        return True
    if verdict.outcome == "skipped":
        return False
    return verdict.checked in ("liveness", "inspected") or verdict.tokens_checked > 0


class Tally:
    """A run's counts by engine, its failures by cause, and the notices that every report has."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str, str, str, str], Row] = {}
        self._spool = tempfile.SpooledTemporaryFile(2**20, "w+")  # noqa: SIM115
        self.causes = Causes()
        self.known: Counter[tuple[str, str]] = Counter()
        """This counts the tests that showed each known failure, by its id and reason."""
        self.whole: dict[str, Extent] = {}
        """On these backends, `-k`, `-m` and the like deselected no test. The value says whether the
        run had the default models and modes, or only those that the user named.
        """
        self._blind_spots = BlindSpots()
        self.combinations: list[Combinations] = []
        """These are the covering arrays that the run planned."""
        self._combined: list[dict[str, str]] = []
        """The mixed workload used all the values of each of these engines."""
        self.inconclusive: Counter[str] = Counter()
        """This counts the inconclusive tests by their reason."""
        self.left: list[str] = []
        """These are the ids of the planned tests that have no verdict."""
        self.checked: set[tuple[str, str]] = set()
        """On each of these pairs of backend and model, a test checked something."""
        self.notices: dict[str, None] = {}
        self.versions: dict[str, str] = {}
        self.settings: dict[str, dict[str, Any]] = {}
        self._switch_was_set: dict[str, bool] = {}
        """A switch is an environment variable of the plugin. See `switches_not_turned`."""
        self.support: defaultdict[tuple[str, str], Matrix] = defaultdict(Matrix)
        """Each pair of backend and plugin has a support matrix of its own."""
        self.qualifications: dict[str, Qualification] = {}
        """These are the figures of each engine that `qualify` has measured."""
        self.unmeasured: list[str] = []
        """These say which engines `qualify` should have measured and could not, and why."""

    def add(self, recording: Recording, verdict: Verdict) -> None:
        key = (verdict.backend, verdict.plugin, verdict.model, verdict.mode, verdict.variant)
        row = self._rows.setdefault(
            key, Row(verdict.backend, verdict.mode, verdict.model, verdict.variant)
        )
        row.outcomes["inconclusive" if verdict.inconclusive else verdict.outcome] += 1
        if is_checked(verdict):
            self.checked.add((verdict.backend, verdict.model))
        row.architecture = recording.weights.architecture if recording.weights else row.architecture
        # A test that skips has only the planned dtype, and not the one that the engine chose.
        if verdict.tokens_checked or not row.precision:
            row.precision = recording.claims.computes_in
        row.tokens += verdict.tokens_checked
        if verdict.inconclusive:
            self.inconclusive[verdict.reason.partition("\n")[0]] += 1
        elif verdict.outcome != "skipped" or verdict.checked == "recorded":
            row.checked.add(verdict.checked)
        else:
            row.skip_reason, row.skip_cause = verdict.message, recording.skip_cause
        row.add_figures(verdict)
        if verdict.outcome == "failed":
            self.causes.add(verdict)
        self._blind_spots.add(recording, verdict)
        ran_through = verdict.outcome in ("passed", "known_failure") and not recording.inconclusive
        if (
            recording.combination
            and ran_through
            and not any(t.crash for t in recording.transcripts)
        ):
            self._combined.append(recording.combination)
        if verdict.outcome == "known_failure":
            self.known[verdict.known_failure or "", verdict.reason] += 1
        for name, turned in recording.switches.items():
            self._switch_was_set[name] = self._switch_was_set.get(name, False) or (
                turned and is_checked(verdict)
            )
        # A test that only reads the plugin's source shows no feature.
        if recording.mode != PLUGIN_MODE:
            self.support[verdict.backend, verdict.plugin].add(recording, verdict)
        if measurement := recording.measurement:
            new = Qualification(recording, measurement)
            self.qualifications.setdefault(recording.engine, new).add(
                recording, measurement, verdict
            )
        self._keep_environment(recording)
        self._spool.write(json.dumps(_entry(verdict)) + "\n")

    @property
    def checked_something(self) -> bool:
        return bool(self.checked)

    @property
    def release_verdict(self) -> Decision | None:
        """This is the worst of the verdicts of `qualify`. It is None if it has judged nothing."""
        is_only_recorded = any("recorded" in row.checked for row in self._rows.values())
        if is_only_recorded or not (self.qualifications or self.unmeasured):
            return None
        decided = [engine.verdict()[0] for engine in self.qualifications.values()]
        return worst_of(
            [*decided, "cannot tell" if self.unmeasured or self.blind_spots else "pass"]
        )

    @property
    def contradictions(self) -> list[str]:
        """These lines describe the claims of support that the run shows to be wrong."""
        return [
            f"on {backend}, {line}"
            for (backend, _), matrix in self.support.items()
            for line in matrix.contradictions()
        ]

    @property
    def blind_spots(self) -> list[str]:
        """These lines describe what the run should have checked, and could not see."""
        is_cut_short = bool(self.left) or self.has_failed
        return list(self._blind_spots.lines(self.support, {} if is_cut_short else self.whole))

    @property
    def coverage(self) -> list[Coverage]:
        return [Coverage.of(plan, self._combined) for plan in self.combinations]

    @property
    def has_failed(self) -> bool:
        return bool(self.summary["failed"] or self.contradictions)

    @property
    def switches_not_turned(self) -> list[str]:
        """These variables of the plugin were set in no test that checked something."""
        return sorted(name for name, turned in self._switch_was_set.items() if not turned)

    @property
    def rows(self) -> list[Row]:
        """These are the table's rows. If a backend ran with several plugins, each row names its
        own.
        """
        plugins = Counter(backend for backend, _ in {key[:2] for key in self._rows})
        return [
            replace(row, backend=f"{backend} ({plugin})") if plugins[backend] > 1 else row
            for (backend, plugin, *_), row in sorted(self._rows.items())
        ]

    @property
    def counts(self) -> dict[str, int]:
        """This counts the tests by outcome, and each test only once."""
        counts = {name: sum(row.outcomes[name] for row in self._rows.values()) for name in OUTCOMES}
        counts["known_failures"] = counts.pop("known_failure")
        return counts

    @property
    def summary(self) -> dict[str, int]:
        """This is the `summary` of `report.json`, whose `skipped` includes inconclusive tests."""
        summary = self.counts
        summary["skipped"] += summary["inconclusive"]
        return summary | {"tokens_checked": sum(row.tokens for row in self._rows.values())}

    def why_nothing_was_checked(self) -> str:
        """Explain why the run checked nothing. Call this only if that is so."""
        if not self._rows:
            return "there is no case"
        ran = {name for name, count in self.counts.items() if count} - {"skipped"}
        if not ran:
            return "every test skipped"
        if ran == {"inconclusive"} and self.summary["tokens_checked"]:
            return "every test that ran was inconclusive"
        return "no token was checked"

    def cases(self) -> Iterator[str]:
        """Yield each test's entry for `report.json`, as JSON text."""
        self._spool.seek(0)
        yield from (line.rstrip("\n") for line in self._spool)

    def close(self) -> None:
        self._spool.close()

    def _keep_environment(self, recording: Recording) -> None:
        """Keep the recording's notices, versions and engine settings for the reports."""
        self.notices |= dict.fromkeys(
            filter(None, [recording.unmet_requirement, *recording.notices])
        )
        # The user has said that these failures of an earlier release hold for this one too.
        for known in recording.carried_failures:
            listed, ran = (
                known.where.plugin + known.where.versions,
                recording.version_of(known.where.plugin),
            )
            self.notices[f"the known failures of {listed} are carried on to {ran}"] = None
        engine_facts = recording.facts.compact() if recording.facts else {}
        found = {
            name: engine_facts[name] for name in ("plugin_path", "platform") if name in engine_facts
        }
        for name, value in (recording.versions | found).items():
            if value not in (seen := self.versions.setdefault(name, value)).split(", "):
                self.versions[name] = f"{seen}, {value}"
        if recording.facts and recording.weights:
            name = " ".join(
                filter(
                    None, [recording.backend, recording.mode, recording.model, recording.variant]
                )
            )
            if self.settings.get(name, {}).get("plugin", recording.plugin) != recording.plugin:
                name += f" ({recording.plugin})"
            self.settings[name] = {
                "plugin": recording.plugin,
                "computes_in": recording.claims.computes_in,
                "shapes": recording.shapes.model_dump(mode="json"),
                "engine": recording.facts.compact(),
                "reference": recording.weights.compact(),
            }


def _entry(verdict: Verdict) -> dict[str, Any]:
    entry = json.loads(verdict.model_dump_json(exclude={"failure", "uses", "triage", "samples"}))
    return dict(entry) | {"tolerance": verdict.limits.headline}
