"""The KV cache can move through one of vLLM's connectors, as in disaggregated prefill.

With `vllm_engine(kv_transfer="decode")` a test gets two offline engines, and the kit passes each
request from the prefill engine to the decode engine as a proxy would. To make a load fail, the kit
cuts the connector's files short. That test is therefore inconclusive with a connector that keeps no
files in `{scratch}`, the engines' temporary folder.
"""

# The prefill engine is sent `max_tokens=1` and `do_remote_decode`, and the `kv_transfer_params`
# that it returns go with the request to the decode engine.

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_spyre_tests._base.options import SCRATCH
from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._features.base import Feature, vllm_is_before
from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._plan.spec import Choice, EngineSpec
from vllm_spyre_tests._records.findings import Finding
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.support import MatrixRow
from vllm_spyre_tests._records.traits import Trait
from vllm_spyre_tests._records.transcripts import EngineFacts, Output, Transcript
from vllm_spyre_tests._records.verdicts import Diagnosis
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._vllm.base import RunningEngine
from vllm_spyre_tests._vllm.hooks import OfflineCall
from vllm_spyre_tests._vllm.offline import OfflineEngine
from vllm_spyre_tests._vllm.stepper import StepObserver, Stepper

_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer", "offload": "kv_both"}
_FOR_A_REMOTE_DECODE = {"do_remote_decode": True, "do_remote_prefill": False}


@check(codes=["transfer"], area="deployment", needs=["connector"])
def transfer(evidence: Evidence) -> Result | None:
    """The decode engine loads what the prefill engine computed. Otherwise it is right but slow."""
    # A connector may move only whole blocks, and not the last token. So only prompts longer than
    # `block + 1` count, and a load for any one of them is enough.
    transcript = evidence.transcript
    block = transcript.bounds.block if transcript.bounds else 0
    # `prefilled` counts the tokens sent to the prefill engine. `damaged` cuts its files short.
    should_load = [
        answer.output
        for answer in evidence.answers
        if (request := answer.request).prefilled == len(request.prompt) > block + 1
        and not (request.damaged or request.refused)
    ]
    if not should_load:
        return None
    if transcript.loaded is None:
        return Result(
            reason="the kit finds no connector in the engine's scheduler", unreadable="connector"
        )
    result = Result(tokens=sum(len(output.tokens) for output in should_load))
    if not any(
        transcript.loaded.get(output.request) or output.cached_tokens for output in should_load
    ):
        result.fail(
            should_load[0], "transfer", "another engine had prefilled it, and nothing was loaded"
        )
    return result


@dataclass(frozen=True)
class _CallSpy:
    """A connector's `update_state_after_alloc`, which first tells a listener of each call."""

    original: Callable[..., Any]
    listener: Callable[[str, int], None]

    def __call__(self, request: Any, blocks: Any, num_external_tokens: int) -> Any:
        self.listener(request.request_id, num_external_tokens)
        return self.original(request, blocks, num_external_tokens)


class _ConnectorLoads(StepObserver):
    """An observer of how many tokens the scheduler has its KV connector load for each request."""

    name = "connector"

    def begin(self) -> None:
        self._loaded: dict[int, int] | None = None
        if connector := getattr(self.scheduling.parts.get("scheduler"), "connector", None):
            self._loaded = {}
            method = connector.update_state_after_alloc
            if isinstance(method, _CallSpy):  # An earlier scenario's observer has wrapped it.
                method = method.original
            connector.update_state_after_alloc = _CallSpy(method, self._note)

    def _note(self, request_id: str, tokens: int) -> None:
        state = self.stepper.request_state(request_id)
        if state and tokens > 0 and self._loaded is not None:
            self._loaded[state.index] = tokens

    def read(self, outputs: Sequence[Output]) -> dict[str, Any]:
        return {} if self._loaded is None else {"loaded": self._loaded}


class _PrefillAndDecode:
    """Two engines that act as one. The results are the decode engine's, where any fault shows."""

    def __init__(self, prefill: OfflineEngine, decode: OfflineEngine, scratch: Path) -> None:
        self._prefill, self._decode, self._scratch = prefill, decode, scratch
        self.facts, self.child = decode.facts, decode.child

    def run(self, requests: Sequence[Request]) -> Transcript:
        sent = list(requests)
        for damaged in (False, True):  # Two runs tell which files are those to damage.
            indices = [i for i, r in enumerate(requests) if r.prefilled and r.damaged == damaged]
            if not indices:
                continue
            earlier = self._files()
            first = self._prefill.run([_for_the_prefill(requests[i], phase=i) for i in indices])
            if crash := first.crash:
                crash = crash.but(cause=f"in the engine that prefills, {crash.cause}")
                return Transcript(requests=tuple(requests), crash=crash)
            for index, output in zip(indices, first.outputs, strict=True):
                sent[index] = sent[index].but(kv_transfer_params=output.kv_transfer_params)
            for path in self._files() - earlier if damaged else ():
                os.truncate(path, path.stat().st_size // 2)
        transcript = self._decode.run(sent).but(requests=tuple(requests))
        if any(request.damaged for request in requests) and not self._files():
            unreadable_reason = "the connector keeps no file that the kit could damage"
            return transcript.but(
                unreadable=transcript.unreadable | {"connector": unreadable_reason}
            )
        return transcript

    def close(self) -> None:
        with contextlib.closing(self._prefill):
            self._decode.close()

    def _files(self) -> set[Path]:
        return {path for path in self._scratch.rglob("*") if path.is_file()}


def _for_the_prefill(request: Request, phase: int) -> Request:
    """Return the request that the prefill engine gets, as a proxy would send it."""
    return Request(
        request.prompt[: request.prefilled],
        max_tokens=1,
        logprobs=None,
        phase=phase,
        cache_salt=request.cache_salt,
        kv_transfer_params=_FOR_A_REMOTE_DECODE,
        **request.given(Trait.WEIGHTS),
    )


class KvTransfer(Feature):
    """A test asks for a KV transfer with `vllm_engine(kv_transfer=...)`."""

    checks = (transfer,)
    markers: Mapping[str, str] = {"kv_transfer": "the KV cache moves through a connector"}
    rows = (
        MatrixRow(
            name=Capability.KV_TRANSFER,
            error_words=r"kv.?(transfer|connector)\w*|\w*connectors?",
            per_request=True,
            finding_kinds=("transfer",),
        ),
    )

    def capability_in_use(self, spec: EngineSpec) -> Capability | None:
        return Capability.KV_TRANSFER if spec.options.kv_transfer else None

    def choices(self, spec: EngineSpec) -> Iterator[Choice]:
        why_not = spec.why_no(Capability.KV_TRANSFER)
        if spec.server or spec.setup.recurrent:
            why_not = (
                why_not or "the kit moves only keys and values, and only between offline engines"
            )
        yield Choice(
            factor="kv_transfer",
            value="decode",
            options={"kv_transfer": "decode"},
            mark="kv_transfer",
            devices=2,
            why_not=why_not,
        )

    def engine_arguments(self, spec: EngineSpec) -> dict[str, Any]:
        if not (role := spec.options.kv_transfer):
            return {}
        example_connector = {
            "kv_connector": "SharedStorageConnector" if vllm_is_before(13) else "ExampleConnector",
            "kv_connector_extra_config": {"shared_storage_path": SCRATCH},
        }
        defaults = {} if vllm_is_before(13) else {"kv_load_failure_policy": "recompute"}
        connector = spec.model.kv_connector or spec.backend.kv_connector or example_connector
        return {"kv_transfer_config": {**defaults, **connector, "kv_role": _ROLES[role]}}

    def engine_count(self, spec: EngineSpec) -> int:
        return 2 if spec.options.kv_transfer == "decode" else 1

    def start_offline(
        self, spec: EngineSpec, start: Callable[[EngineSpec], OfflineEngine], scratch: Path
    ) -> RunningEngine | None:
        if spec.options.kv_transfer != "decode":
            return None
        prefill = start(replace(spec, options=spec.options.but(kv_transfer="prefill")))
        with contextlib.ExitStack() as unless_both_start:
            unless_both_start.callback(prefill.close)
            pair = _PrefillAndDecode(prefill, start(spec), scratch)
            unless_both_start.pop_all()
        return pair

    def facts(self, config: Any) -> dict[str, Any]:
        transfer_config = config.kv_transfer_config
        return {"kv_connector": (transfer_config and transfer_config.kv_connector) or ""}

    def read_back(
        self, spec: EngineSpec, facts: EngineFacts
    ) -> Iterator[tuple[str, object, object]]:
        if spec.options.kv_transfer:
            yield "KV connector", "on", "on" if facts.kv_connector else "off"

    def offline(self, request: Request, call: OfflineCall) -> None:
        if request.kv_transfer_params:
            call.params["extra_args"] = {"kv_transfer_params": dict(request.kv_transfer_params)}

    def observers(self, stepper: Stepper) -> Sequence[StepObserver]:
        return [_ConnectorLoads(stepper)]

    def output_fields(self, request: Request, result: Any) -> dict[str, Any]:
        if request.kv_transfer_params:
            return {"kv_transfer_params": result.kv_transfer_params}
        return {}

    def took_effect(self, transcript: Transcript, output: Output) -> Collection[str]:
        return ["kv_transfer"] if (transcript.loaded or {}).get(output.request) else []

    def diagnose(self, transcript: Transcript, first: Finding) -> Diagnosis | None:
        is_first_token_wrong = first.kind in ("logprob", "token") and first.position == 0
        if is_first_token_wrong and first.request in (transcript.loaded or ()):
            because = "it is wrong from its first token, and its cache came from a connector"
        elif transcript.crash and any(".kv_transfer." in m for m in transcript.crash.modules):
            because = "it broke down in a KV connector"
        else:
            return None
        return Diagnosis(area="deployment", evidence=(because,))

    def why_invalid(self, request: Request, spec: EngineSpec, reference: Reference) -> str | None:
        if request.prefilled and spec.options.kv_transfer != "decode":
            return 'prefilled needs an engine with kv_transfer = "decode"'
        return None

    def why_not_locatable(self, spec: EngineSpec, requests: Sequence[Request]) -> str | None:
        return "no one worker computes all of the request" if spec.options.kv_transfer else None

    def fits_in_a_script(self, spec: EngineSpec, requests: Sequence[Request]) -> bool:
        return not spec.options.kv_transfer
