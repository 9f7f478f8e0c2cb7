"""A reference is the Hugging Face model that an engine is judged against.

This module opens one for each model, and keeps them from running the machine out of memory.
"""

from pathlib import Path

from vllm_spyre_tests._base.errors import NoRoom, UsageError
from vllm_spyre_tests._base.terms import Kind
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._models import contents, hub, layouts, locate
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._processes import machine
from vllm_spyre_tests._processes.machine import memory_for
from vllm_spyre_tests._records.recordings import Weights
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._session.services import Services


class References:
    """The references that this process has open, by model."""

    def __init__(self, services: Services, model_dir: Path | None) -> None:
        self._services, self._model_dir = services, model_dir
        self._open: dict[tuple[str, str | None, Kind, bool], Reference] = {}

    def of_spec(self, spec: EngineSpec) -> Reference:
        model = spec.model
        # A layout is a small model saved in a special format. Its twin is the layout that Hugging
        # Face loads in its place.
        if twin := layouts.judged_by(model.id):
            return self.of(twin, None, spec.setup.kind, trust=False)
        source, revision = (
            (model.reference, None) if model.reference else (model.id, model.revision)
        )
        return self.of(source, revision, spec.setup.kind, model.trust_remote_code)

    def of(self, source: str, revision: str | None, kind: Kind, trust: bool) -> Reference:
        if (key := (source, revision, kind, trust)) not in self._open:
            folder = locate.fetch(source, revision, self._model_dir, kind=kind)
            if trust:
                hub.fetch_borrowed_code(folder)
            weights = Weights(
                source=source,
                revision=folder.name if hub.is_snapshot(folder) else revision,
                fingerprint=contents.fingerprint(folder),
                kind=kind,
                architecture=contents.architecture(folder),
                trust_remote_code=trust,
            )
            connect = self._services.reference
            self._open[key] = Reference(weights, folder, connect, self._make_room, FEATURES)
        return self._open[key]

    def recorded(self, weights: Weights, source: str | None, trust: bool) -> Reference:
        """Return a stored recording's reference. `source` is where its weights are now."""
        if weights.trust_remote_code and not trust:
            raise UsageError(
                f"{weights.source} runs its own code. Allow it with --trust-remote-code"
            )
        revision = weights.revision if source in (None, weights.source) else None
        reference = self.of(
            source or weights.source, revision, weights.kind, weights.trust_remote_code
        )
        # An old recording's fingerprint may cover both Hugging Face's and Mistral's weight files.
        if weights.fingerprint != reference.weights.fingerprint and (
            weights.fingerprint != contents.fingerprint(reference.folder, both_formats=True)
        ):
            raise UsageError(
                f"the weights of {reference.weights.source} differ from those recorded: the "
                f"fingerprint is {reference.weights.fingerprint[:12]}, not {weights.fingerprint[:12]}"
            )
        return reference

    def unload(self) -> None:
        if self._open:  # All references live in one process, and any one's `unload` empties it.
            next(iter(self._open.values())).unload()

    def _make_room(self, reference: Reference) -> None:
        """Unload the other references if this one does not fit, and raise `NoRoom` if need be."""
        need = memory_for(reference.size)
        if machine.free_memory() >= need or reference.is_loaded():
            return
        reference.unload()  # This unloads every reference.
        if (free := machine.free_memory()) < need:
            raise NoRoom(
                f"the reference for {reference.weights.source} needs {need / 1e9:.1f} GB, and "
                f"{free / 1e9:.1f} GB are free. Use --record-only here, and judge on a larger machine"
            )
