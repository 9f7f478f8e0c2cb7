"""Pipeline, data and expert parallelism. The check `ranks` holds a request to the rank that it names."""

from typing import Annotated, Any

from pydantic import NonNegativeInt

from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._features.base import EngineSpec, Feature, HttpCall, Reference, Trait

_CAPABILITIES = {
    "pipeline": Capability.PIPELINE,
    "data": Capability.DATA_PARALLEL,
    "expert": Capability.EXPERT_PARALLEL,
}


class Parallelism(Feature):
    """A test asks for it with `vllm_engine(parallel=...)`. Data parallelism needs a server."""

    rank: Annotated[NonNegativeInt | None, Trait.DELIVERY] = None
    """The data-parallel rank that must serve it."""

    def http(self, call: HttpCall) -> None:
        if self.rank is not None:
            call.headers["X-data-parallel-rank"] = str(self.rank)

    def problem(self, spec: EngineSpec, reference: Reference) -> str | None:
        count = Parallelism.sizes(spec)["data_parallel_size"] if spec.server else 0
        if self.rank is not None and self.rank >= count:
            return f"it names rank {self.rank}, and this is no server with so many"
        return None

    @classmethod
    def started_with(cls, spec: EngineSpec) -> Capability | None:
        return _CAPABILITIES.get(spec.options.parallel or "")

    @classmethod
    def engine_arguments(cls, spec: EngineSpec) -> dict[str, Any]:
        kind, arguments = spec.options.parallel, dict[str, Any]()
        if kind == "pipeline":
            arguments["pipeline_parallel_size"] = 2
        if kind == "expert":
            arguments["enable_expert_parallel"] = True
        if kind == "data" or (kind == "expert" and spec.setup.tensor_parallel == 1):
            arguments["data_parallel_size"] = 2
            arguments |= {"api_server_count": 1} if spec.server else {}
        return arguments

    @classmethod
    def sizes(cls, spec: EngineSpec) -> dict[str, int]:
        """What each kind multiplies the number of workers by, the user's own arguments included."""
        arguments = cls.engine_arguments(spec) | spec.model.engine_args
        given = {
            name: arguments.get(name) for name in ("pipeline_parallel_size", "data_parallel_size")
        }
        return {name: size if isinstance(size, int) else 1 for name, size in given.items()}
