"""A blank recording says what a test runs on and what is expected, before anything has run.

A recording is the stored form of one test. The recorder adds the transcripts, which are the
requests and what came back. `Claims` and `Recording` in `_records/recordings.py` describe each
field. Switches are the plugin's own environment variables.
"""

import functools
import platform

from packaging.utils import canonicalize_name

from vllm_spyre_tests._backends import plugins
from vllm_spyre_tests._base.checkouts import imported_version, unmet_requirement
from vllm_spyre_tests._base.packages import installed_version
from vllm_spyre_tests._base.secrets import without_secrets
from vllm_spyre_tests._base.terms import Tolerance
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge import registry
from vllm_spyre_tests._plan.finding_switches import switches_of
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._plan.targets import Target
from vllm_spyre_tests._records.recordings import LIBRARIES, PLUGIN_MODE, Claims, Recording
from vllm_spyre_tests._session.refused_starts import started_with

_KIT = "vllm-spyre-tests"


@functools.cache
def versions(plugin: str, *others: str) -> dict[str, str]:
    """Return the versions of these packages, the kit, vLLM, and their main dependencies."""
    under = plugins.libraries_under(plugin)
    found = {"python": platform.python_version(), _KIT: installed_version(_KIT)}
    found |= {
        name: imported_version(name) for name in (plugin, *under, *others, "vllm", *LIBRARIES)
    }
    return {name: version for name, version in found.items() if version}


def blank_recording(target: Target, test_id: str) -> Recording:
    backend = target.backend
    with_known_failures = {known.where.plugin for known in target.known_failures}
    recording = Recording(
        id=test_id,
        backend=backend.name,
        hardware=backend.hardware,
        mode=PLUGIN_MODE,
        model=backend.plugin,
        shapes=backend.shapes,
        versions=versions(
            backend.plugin, *sorted(with_known_failures - {canonicalize_name(backend.plugin)})
        ),
        distribution=backend.plugin,
        unmet_requirement="" if target.settings.base_url else unmet_requirement(backend.plugin),
        switches=dict.fromkeys(switches_of(backend.plugin), False),
        claims=Claims(dtype=backend.dtypes[0], unreadable=sorted(target.unreadable)),
    )
    return _with_engine_fields(recording, target) if isinstance(target, EngineSpec) else recording


def _with_engine_fields(recording: Recording, spec: EngineSpec) -> Recording:
    variables = spec.environment if spec.starts else {}
    named = spec.check_options["model"]  # the `--model` that gives this engine
    return recording.but(
        mode=spec.mode_name,
        model=spec.model.id,
        planned_model="" if named == spec.model.id else named,
        architecture=spec.checkpoint.architecture,
        variant="-".join(filter(None, [spec.model.name, spec.variant])),
        server=spec.server,
        shapes=spec.setup.shapes,
        options=spec.options.but(
            env=without_secrets(spec.options.env),
            engine_args=without_secrets(spec.options.engine_args),
        ),
        started_with=started_with(spec),
        switches={name: name in variables or spec.sets(name) for name in recording.switches},
        notices=tuple(spec.backend.notices()) if spec.starts else (),
        declined=spec.declined,  # features that the platform refused or ignored when asked
        claims=claims_of(spec),
    )


def claims_of(spec: EngineSpec) -> Claims:
    """Return what the checks expect of the engine, such as its precision and capabilities."""
    model, backend, quantized = spec.model, spec.backend, spec.checkpoint.quantized
    backend_tolerance = backend.tolerance(spec.setup, quantized) or Tolerance()
    return Claims(
        dtype=spec.setup.dtype,
        precision=spec.precision,
        precision_by_user=model.precision is not None,
        capabilities=tuple(sorted(spec.capabilities)),
        backend_probability=backend_tolerance.probability,
        backend_pooling=backend_tolerance.pooling,
        backend_noise=backend_tolerance.noise,
        tolerance=model.tolerance,
        job_probability=spec.settings.probability_limits_from_env[quantized],
        min_p_last=backend.min_p_last,
        own_weights=model.reference is None,  # Hugging Face loads the engine's own weights.
        quantized=quantized,
        liveness_only=model.liveness_only,
        support=spec.support,
        may_refuse=None if spec.may_refuse is None else sorted(spec.may_refuse),
        unreadable=sorted(spec.unreadable),
        checks={
            name: declared.package
            for name, declared in registry.added().items()
            if backend.name in (declared.backends or [backend.name])
        },
        **{name: value for feature in FEATURES for name, value in feature.claims(spec).items()},
    )
