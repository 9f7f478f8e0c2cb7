"""Pipeline, data and expert parallelism. Tensor parallelism is in `_plan/planning.py`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._features.base import Feature
from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._plan.spec import Choice, EngineSpec
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.support import MatrixRow
from vllm_spyre_tests._records.transcripts import EngineFacts
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._vllm.hooks import HttpCall

_CAPABILITIES = {
    "pipeline": Capability.PIPELINE,
    "data": Capability.DATA_PARALLEL,
    "expert": Capability.EXPERT_PARALLEL,
}


@check(codes=["rank"], area="deployment")
def ranks(evidence: Evidence) -> Result | None:
    """Each data-parallel rank generates the tokens of the requests that name it."""
    transcript, tokens_for = evidence.transcript, Counter[int | None]()
    for answer in evidence.answers:
        tokens_for[answer.request.rank] += len(answer.output.tokens)
    if not tokens_for.keys() - {None} or any(out.aborted is not None for out in transcript.outputs):
        return None
    if not (transcript.counts and (served := transcript.counts.by_rank)):
        return Result(
            reason="the server's metrics do not tell its ranks apart", unreadable="metrics"
        )
    result = Result(tokens=tokens_for.total())
    for rank, count in sorted(served.items()):
        # Any rank may serve the requests that name none.
        if not tokens_for[rank] <= count <= tokens_for[rank] + tokens_for[None]:
            text = f"rank {rank} generated {count} tokens, and its requests have {tokens_for[rank]}"
            result.fail(None, "rank", text, got=count, expected=tokens_for[rank])
    return result


class Parallelism(Feature):
    """A test asks for ranks with `vllm_engine(parallel=...)`. Data parallelism needs a server."""

    checks = (ranks,)
    markers: Mapping[str, str] = {
        "pipeline": "pipeline parallelism",
        "data_parallel": "data and expert parallelism",
    }
    rows = (
        MatrixRow(name=Capability.PIPELINE, error_words=r"pipeline\w*"),
        MatrixRow(name=Capability.DATA_PARALLEL, error_words=r"data.parallel\w*"),
        MatrixRow(name=Capability.EXPERT_PARALLEL, error_words=r"expert.parallel\w*"),
    )

    def capability_in_use(self, spec: EngineSpec) -> Capability | None:
        return _CAPABILITIES.get(spec.options.parallel or "")

    def choices(self, spec: EngineSpec) -> Iterator[Choice]:
        no_server = "data parallelism needs a server" * (not spec.server)
        for kind, mark, reason in (
            ("pipeline", "pipeline", ""),
            ("data", "data_parallel", no_server),
        ):
            yield Choice(
                factor="parallel",
                value=kind,
                options={"parallel": kind},
                mark=mark,
                devices=2,
                why_not=spec.why_no(_CAPABILITIES[kind]) or reason,
            )

    def engine_arguments(self, spec: EngineSpec) -> dict[str, Any]:
        kind, arguments = spec.options.parallel, dict[str, Any]()
        if kind == "pipeline":
            arguments["pipeline_parallel_size"] = 2
        if kind == "expert":
            arguments["enable_expert_parallel"] = True
        if kind == "data" or (kind == "expert" and spec.setup.tensor_parallel == 1):
            arguments["data_parallel_size"] = 2  # experts need several ranks
            arguments |= {"api_server_count": 1} if spec.server else {}
        return arguments

    def rank_multiplier(self, spec: EngineSpec) -> int:
        return self._size(spec, "pipeline") * self._size(spec, "data")

    def read_back(
        self, spec: EngineSpec, facts: EngineFacts
    ) -> Iterator[tuple[str, object, object]]:
        """Yield each setting's name, the value asked for, and the value that the engine has."""
        if spec.options.parallel:
            yield "number of pipeline stages", self._size(spec, "pipeline"), facts.pipeline_parallel
            yield "data-parallel size", self._size(spec, "data"), facts.data_parallel
        if spec.options.parallel == "expert":
            yield "expert parallelism", "on", "on" if facts.expert_parallel else "off"

    def http(self, request: Request, call: HttpCall) -> None:
        if request.rank is not None:
            call.headers["X-data-parallel-rank"] = str(request.rank)

    def why_invalid(self, request: Request, spec: EngineSpec, reference: Reference) -> str | None:
        count = self._size(spec, "data") if spec.server else 0
        if request.rank is not None and request.rank >= count:
            return f"it names rank {request.rank}, and this is no server with so many"
        return None

    def why_not_locatable(self, spec: EngineSpec, requests: Sequence[Request]) -> str | None:
        if spec.options.parallel == "pipeline":
            return "no one worker computes all of the request"
        return None

    def _size(self, spec: EngineSpec, kind: str) -> int:
        """Return the engine's `KIND_parallel_size`, which the user's `engine_args` may set too."""
        size = (self.engine_arguments(spec) | spec.model.engine_args).get(f"{kind}_parallel_size")
        return size if isinstance(size, int) else 1
