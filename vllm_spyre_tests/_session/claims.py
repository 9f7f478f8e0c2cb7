"""What a recording says of its engine, before anything has run."""

import functools
import platform

from packaging.utils import canonicalize_name

from vllm_spyre_tests._backends.base import installed_version
from vllm_spyre_tests._base.terms import Tolerance
from vllm_spyre_tests._judge import registry
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.recordings import LIBRARIES, Claims, Recording


@functools.cache
def versions(*distributions: str) -> dict[str, str]:
    """Theirs, with those of the kit, vLLM and the reference's libraries."""
    names = dict.fromkeys(["vllm-spyre-tests", *distributions, "vllm", *LIBRARIES])
    found = {name: version for name in names if (version := installed_version(name))}
    return {"python": platform.python_version(), **found}


def blank_recording(spec: EngineSpec, test_id: str) -> Recording:
    model, backend = spec.model, spec.backend
    outer = backend.tolerance(spec.setup, spec.quantized) or Tolerance()
    at_fault = {known.where.plugin for known in spec.known_failures}
    return Recording(
        id=test_id,
        backend=backend.name,
        mode=spec.mode_name,
        model=model.id,
        variant="-".join(filter(None, [model.name, spec.variant])),
        shapes=spec.setup.shapes,
        versions=versions(backend.plugin, *sorted(at_fault - {canonicalize_name(backend.plugin)})),
        distribution=backend.plugin,
        notices=() if spec.skip_reason or spec.url else tuple(backend.notices()),
        claims=Claims(
            dtype=spec.setup.dtype,
            precision=spec.precision,
            precision_by_user=model.precision is not None,
            capabilities=tuple(sorted(spec.capabilities)),
            backend_probability=outer.probability,
            backend_pooling=outer.pooling,
            tolerance=model.tolerance,
            job_probability=spec.job_limit,
            min_p_last=backend.min_p_last,
            own_weights=model.reference is None,
            quantized=spec.quantized,
            liveness_only=model.liveness_only,
            checks={
                name: declared.package
                for name, declared in registry.added().items()
                if backend.name in (declared.backends or [backend.name])
            },
        ),
    )
