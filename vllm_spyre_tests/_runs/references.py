"""The reference for each model, kept from running the machine out of memory."""

from collections.abc import Callable
from pathlib import Path

from vllm_spyre_tests._data.cases import Weights
from vllm_spyre_tests._data.errors import UsageError
from vllm_spyre_tests._data.terms import Kind
from vllm_spyre_tests._models import contents, hub, locate
from vllm_spyre_tests._processes import machine
from vllm_spyre_tests._reference.client import NoReference, Reference
from vllm_spyre_tests._runs.services import Services

_OVERHEAD = 1.25


def memory_for(float32_size: int) -> int:
    """The memory that a model of this size takes while it loads and runs."""
    return int(float32_size * _OVERHEAD) + 2**29


class References:
    """The references that this process has open, by model."""

    def __init__(
        self, services: Services, model_dir: Path | None, say: Callable[[str], None]
    ) -> None:
        self._services, self._model_dir, self._say = services, model_dir, say
        self._open: dict[tuple[str, str | None, Kind, bool], Reference] = {}
        self.free_up: Callable[[], None] = lambda: None
        """Called when a reference does not fit beside what is running."""

    def of(self, source: str, revision: str | None, kind: Kind, trust: bool) -> Reference:
        if (key := (source, revision, kind, trust)) not in self._open:
            folder = locate.fetch(source, revision, self._model_dir, self._say, kind=kind)
            if trust:
                hub.fetch_borrowed_code(folder, self._say)
            weights = Weights(
                source=source,
                revision=folder.name if hub.is_snapshot(folder) else revision,
                fingerprint=contents.fingerprint(folder),
                kind=kind,
                architecture=contents.architecture(folder),
                trust_remote_code=trust,
            )
            self._open[key] = Reference(weights, folder, self._services.reference, self._make_room)
        return self._open[key]

    def recorded(self, weights: Weights, source: str | None, trust: bool) -> Reference:
        """The reference for a stored case. `source` is where its weights are on this machine."""
        if weights.trust_remote_code and not trust:
            raise UsageError(
                f"{weights.source} runs its own code. Allow it with --trust-remote-code"
            )
        revision = weights.revision if source in (None, weights.source) else None
        reference = self.of(
            source or weights.source, revision, weights.kind, weights.trust_remote_code
        )
        if reference.weights.fingerprint != weights.fingerprint:
            raise UsageError(
                f"the weights of {reference.weights.source} differ from those recorded: the "
                f"fingerprint is {reference.weights.fingerprint[:12]}, not {weights.fingerprint[:12]}"
            )
        return reference

    def unload(self) -> None:
        if self._open:  # all share one service
            next(iter(self._open.values())).unload()

    def _make_room(self, reference: Reference) -> None:
        need = memory_for(reference.size)
        if machine.free_memory() >= need or reference.is_loaded():
            return
        reference.unload()
        if machine.free_memory() < need:
            self.free_up()
        if (free := machine.free_memory()) < need:
            raise NoReference(
                f"the reference for {reference.weights.source} needs {need / 1e9:.1f} GB, and "
                f"{free / 1e9:.1f} GB are free. Use --record-only here, and judge on a larger machine"
            )
