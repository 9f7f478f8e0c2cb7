"""Moving the KV cache through one of vLLM's connectors. The check `transfer` sees that it moved."""

from typing import Annotated, Any

from pydantic import PositiveInt

from vllm_spyre_tests._base.record import Table
from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._features.base import (
    SCRATCH,
    EngineSpec,
    Feature,
    OfflineCall,
    Reference,
    Trait,
    vllm_is_before,
)

_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer", "offload": "kv_both"}


class KvTransfer(Feature):
    """A test asks for it with `vllm_engine(kv_transfer=...)`."""

    prefilled: Annotated[PositiveInt | None, Trait.DELIVERY] = None
    """The engine that prefills is first sent so many tokens of the prompt."""
    damaged: Annotated[bool, Trait.DELIVERY] = False
    """The files that this leaves in the connector's folder are then cut short, so the load fails."""
    kv_transfer_params: Annotated[Table | None, Trait.DELIVERY] = None
    """For the connector. Between two engines, the kit hands them on as a proxy does."""

    def offline(self, call: OfflineCall) -> None:
        if self.kv_transfer_params:
            call.params["extra_args"] = {"kv_transfer_params": dict(self.kv_transfer_params)}

    def problem(self, spec: EngineSpec, reference: Reference) -> str | None:
        if self.prefilled and spec.options.kv_transfer != "decode":
            return 'prefilled needs an engine with kv_transfer = "decode"'
        return None

    @classmethod
    def started_with(cls, spec: EngineSpec) -> Capability | None:
        return Capability.KV_TRANSFER if spec.options.kv_transfer else None

    @classmethod
    def engine_arguments(cls, spec: EngineSpec) -> dict[str, Any]:
        if not (part := spec.options.kv_transfer):
            return {}
        of_vllm = {
            "kv_connector": "SharedStorageConnector" if vllm_is_before(13) else "ExampleConnector",
            "kv_connector_extra_config": {"shared_storage_path": SCRATCH},
        }
        usual = {} if vllm_is_before(13) else {"kv_load_failure_policy": "recompute"}
        connector = spec.model.kv_connector or spec.backend.kv_connector or of_vllm
        return {"kv_transfer_config": {**usual, **connector, "kv_role": _ROLES[part]}}
