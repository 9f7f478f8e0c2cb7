"""The known failures of a run: the kit's, the backends' and the user's."""

import difflib
import importlib.metadata
from collections.abc import Collection, Iterable, Iterator, Mapping

from packaging.utils import canonicalize_name

from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._backends.base import Backend
from vllm_spyre_tests._backends.core import EngineSetup
from vllm_spyre_tests._base.errors import choose
from vllm_spyre_tests._base.packages import installed_version
from vllm_spyre_tests._config import files, models
from vllm_spyre_tests._config.files import Layer
from vllm_spyre_tests._records.findings import LEAK
from vllm_spyre_tests._records.known_failures import KnownFailure


class KnownFailureList:
    """Those whose package is installed in a version that has them, less the retired ones."""

    def __init__(self, packaged: Mapping[str, Layer], user: Layer) -> None:
        self._origin = user.origin
        others = list(files.shipped("known_failures").content.known_failures)
        for name, layer in packaged.items():
            for known in layer.content.known_failures:
                others.append(_placed(known, backends=known.where.backends or [name]))
        self._plugins = {canonicalize_name(registry.load(name).plugin) for name in registry.names()}
        self._familiar = {*self._plugins, *(known.where.plugin for known in others)}

        self._layers = (*packaged.values(), user)
        own = []
        for known in user.content.known_failures:
            for name in known.where.backends:
                choose(
                    name, registry.names(), "backend", f"{user.origin}: known failure {known.id}"
                )
            own.append(_placed(known, models=[models.located(m, user) for m in known.where.models]))
        retired, carried = user.content.retired_failures, user.content.carried_failures
        ids = [*(known.id for known in (*others, *own)), *_WITHDRAWN]
        for key, names in {"retired_failures": retired, "carried_failures": carried}.items():
            for name in names:
                choose(name, ids, "known failure", f"{user.origin}: {key}")
        self._own = [known for known in own if known.id not in retired]
        self.harmful = [known for known in (*others, *own) if known.spoils_the_engine]
        """Those that would stop or spoil a server, whatever is installed here."""
        self._active: list[KnownFailure] = []
        self._inactive: list[KnownFailure] = []
        provable = {(k.id, k.where.plugin) for k in (*others, *own) if k.tests or k.shown_by}
        for known in (*others, *own):
            where, version = known.where, installed_version(known.where.plugin)
            if version and known.id not in retired:
                follows = where.is_followed_by(version) and (known.id, where.plugin) in provable
                holds = where.is_listed_for(version) or follows or known.id in carried
                (self._active if holds else self._inactive).append(known)

    def refuse_unknown_findings(self, codes: Collection[str]) -> None:
        """Raise `UsageError` if an entry names a finding that is none of these codes or their kinds."""
        valid = {LEAK, *codes, *(code.partition(".")[0] for code in codes)}
        for layer in self._layers:
            for known in layer.content.known_failures:
                for name in known.shows.findings:
                    choose(name, valid, "finding", f"{layer.origin}: known failure {known.id}")

    def on(self, backend: Backend, setup: EngineSetup, model: str) -> list[KnownFailure]:
        return self._placed_on(self._active, backend, setup, model)

    def of_other_versions(
        self, backend: Backend, setup: EngineSetup, model: str
    ) -> list[KnownFailure]:
        """Those that would be on this engine, but for the version that is installed."""
        return self._placed_on(self._inactive, backend, setup, model)

    def _placed_on(
        self, listed: Iterable[KnownFailure], backend: Backend, setup: EngineSetup, model: str
    ) -> list[KnownFailure]:
        """An entry for a library holds under any plugin, and one for a plugin only under that."""
        rivals = self._plugins - {"vllm", canonicalize_name(backend.plugin)}
        return [
            known
            for known in listed
            if (where := known.where).plugin not in rivals
            and backend.hardware in (where.hardware or [backend.hardware])
            and backend.name in (where.backends or [backend.name])
            and setup.mode in (where.modes or [setup.mode])
            and setup.dtype in (where.dtypes or [setup.dtype])
            and model in (where.models or [model])
        ]

    @property
    def own(self) -> list[KnownFailure]:
        """The user's that are in force."""
        return [known for known in self._own if known in self._active]

    def doubts(self, hardware: Collection[str], listed_models: Collection[str]) -> list[str]:
        """Where an entry of the user's names what is not here. It may be meant for another machine."""
        found = (
            f"{self._origin}: the known failure {known.id} {doubt}"
            for known in self._own
            for doubt in self._doubts_about(known, hardware, listed_models)
        )
        return list(dict.fromkeys(found))

    def _doubts_about(
        self, known: KnownFailure, hardware: Collection[str], listed_models: Collection[str]
    ) -> Iterator[str]:
        where = known.where
        if known.shows.findings and not (known.tests or known.sometimes):
            yield "names no test, so it covers nothing. Give `tests` or `sometimes`."
        if not (where.plugin in self._familiar or installed_version(where.plugin)):
            installed = map(canonicalize_name, (d.name for d in importlib.metadata.distributions()))
            hint = _hint(where.plugin, {*self._familiar, *installed})
            yield f"does not apply: {where.plugin!r} is not installed.{hint}"
        for name in set(where.hardware).difference(hardware):
            yield f"names the hardware {name!r}, which no backend has.{_hint(name, hardware)}"
        for name in set(where.models).difference(listed_models):
            yield f"names the model {name!r}, which is not listed.{_hint(name, listed_models)}"


_WITHDRAWN = ("experts-need-ipex",)
"""Ids that were once shipped, which a stored configuration may retire."""


def _placed(known: KnownFailure, **where: object) -> KnownFailure:
    return known.but(where=known.where.but(**where))


def _hint(word: str, choices: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, sorted(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
