"""The base class of a feature.

A feature holds no state. Its data is in its fields of `Request` and of `EngineOptions`. It
overrides only the hooks that it needs. Each group of hooks is defined beside its caller:

- `EngineHooks` (`_plan/spec.py`) say how an engine with the feature is started.
- `VllmHooks` (`_vllm/hooks.py`) send a request's fields to vLLM, and read what comes back.
- `ReferenceHooks` (`_reference/hooks.py`) change the reference, Hugging Face's model, to match.
- `JudgeHooks` (`_judge/hooks.py`) hold its checks and its rows in the report's table of features.
- `Feature` itself has the hooks of the session, the fuzzer and the triage of failures.

`cache_salt.py` is a short example.
"""

import random
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.version import Version

from vllm_spyre_tests._base.options import EngineOptions
from vllm_spyre_tests._base.packages import installed_version
from vllm_spyre_tests._config.models import Model
from vllm_spyre_tests._judge.hooks import JudgeHooks
from vllm_spyre_tests._plan.spec import EngineHooks, EngineSpec
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import EngineFacts
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._reference.hooks import ReferenceHooks
from vllm_spyre_tests._vllm.base import RunningEngine
from vllm_spyre_tests._vllm.hooks import VllmHooks
from vllm_spyre_tests._vllm.offline import OfflineEngine


def vllm_is_before(minor: int) -> bool:
    """Say whether vLLM is older than 0.`minor`. A build without git tags says 0.1, and is not."""
    version = installed_version("vllm")
    return version is not None and (0, 2) <= Version(version).release < (0, minor)


@dataclass(frozen=True, kw_only=True)
class RandomRequest:
    """A request of a random workload, while it is being drawn."""

    spec: EngineSpec
    random: random.Random
    prompt: tuple[int, ...]
    fuzzing: bool
    """False for the suite's workloads, which must stay the same when a feature is added."""


class Feature(EngineHooks, VllmHooks, ReferenceHooks, JudgeHooks):
    """Something that a request or an engine can have beyond a plain prompt."""

    markers: Mapping[str, str] = {}
    """The pytest markers of the feature's tests, each with its description."""

    # Running and judging

    def check_settings(self, model: Model) -> None:
        """Raise `UsageError` if the feature's keys in a model's configuration are wrong."""

    def start_offline(
        self, spec: EngineSpec, start: Callable[[EngineSpec], OfflineEngine], scratch: Path
    ) -> RunningEngine | None:
        """Start a deployment of several offline engines. None has the kit start a single one."""
        return None

    def read_back(
        self, spec: EngineSpec, facts: EngineFacts
    ) -> Iterable[tuple[str, object, object]]:
        """Yield a name, the value asked for and the value that runs. A difference fails the start."""
        return ()

    def claims(self, spec: EngineSpec) -> dict[str, Any]:
        """Return more fields of `Claims`, which tells the checks what to expect of the engine."""
        return {}

    def why_unjudgeable(self, spec: EngineSpec) -> str | None:
        """Say what the reference lacks on this machine to judge the engine. Its tests then skip."""
        return None

    def why_invalid(self, request: Request, spec: EngineSpec, reference: Reference) -> str | None:
        """Say why this request from a scenario file cannot run on this engine."""
        return None

    # Random workloads

    def random_fields(self, request: RandomRequest) -> dict[str, Any]:
        """Draw the feature's fields for a random request."""
        return {}

    def unsupported_fields(self, spec: EngineSpec) -> Collection[str]:
        """Name the fields of `Request` that this engine does not take, so that none is drawn."""
        return ()

    def expected_facts(self, spec: EngineSpec) -> dict[str, Any]:
        """Predict fields of `EngineFacts`, to keep random workloads clear of known failures."""
        return {}

    def engines_to_fuzz(self, spec: EngineSpec, draw: random.Random) -> Iterable[EngineOptions]:
        """Yield the variations of this engine that the fuzzer should search too."""
        return ()

    # After a failure

    def simplifications(self, request: Request) -> Iterable[dict[str, Any]]:
        """Yield changes that make a failing request simpler. Resetting a field is tried anyway."""
        return ()

    def why_not_locatable(self, spec: EngineSpec, requests: Sequence[Request]) -> str | None:
        """Say why hooks in the model cannot show in which layer these requests go wrong."""
        return None

    def fits_in_a_script(self, spec: EngineSpec, requests: Sequence[Request]) -> bool:
        """Say whether the plain vLLM script in `repro/` can run these requests on this engine.

        The script makes the call that the hook `offline` describes.
        """
        return True
