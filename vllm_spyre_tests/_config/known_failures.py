"""Gather the known failures of a run from the kit, the backends and the user.

A known failure is an expected fault, like an xfail. Its `where` says which engines have it, and its
`shows.findings` has the codes of what the kit's checks then report.
"""

import importlib.metadata
from collections.abc import Collection, Iterable, Iterator, Mapping

from packaging.utils import canonicalize_name

from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._backends.base import Backend
from vllm_spyre_tests._backends.core import EngineSetup
from vllm_spyre_tests._base.checkouts import imported_version
from vllm_spyre_tests._base.errors import choose, did_you_mean
from vllm_spyre_tests._base.packages import installed_version
from vllm_spyre_tests._config import files, models
from vllm_spyre_tests._config.files import Layer
from vllm_spyre_tests._records.findings import LEAK
from vllm_spyre_tests._records.known_failures import KnownFailure


class KnownFailureList:
    """The known failures of a run.

    An entry is active if its package is installed in a version that has the fault, and the user has
    not retired it as fixed. The user can also carry an entry, which applies it to any version.
    """

    def __init__(self, packaged: Mapping[str, Layer], user: Layer) -> None:
        self._origin = user.origin
        shipped = list(files.shipped("known_failures").content.known_failures)
        for name, layer in packaged.items():
            for known in layer.content.known_failures:
                shipped.append(_with_where(known, backends=known.where.backends or [name]))
        self._plugins = {canonicalize_name(registry.load(name).plugin) for name in registry.names()}
        self._known_packages = {*self._plugins, *(known.where.plugin for known in shipped)}

        self._layers = (*packaged.values(), user)
        from_user = []
        for known in user.content.known_failures:
            for name in known.where.backends:
                choose(
                    name, registry.names(), "backend", f"{user.origin}: known failure {known.id}"
                )
            from_user.append(
                _with_where(known, models=[models.located(m, user) for m in known.where.models])
            )
        retired, carried = user.content.retired_failures, user.content.carried_failures
        ids = [*(known.id for known in (*shipped, *from_user)), *_WITHDRAWN_IDS]
        for key, names in {"retired_failures": retired, "carried_failures": carried}.items():
            for name in names:
                choose(name, ids, "known failure", f"{user.origin}: {key}")
        self._user_entries = [known for known in from_user if known.id not in retired]
        self.harmful = [known for known in (*shipped, *from_user) if known.spoils_the_engine]
        """These entries, active or not, are crashes, hangs or faults that break later requests."""
        self._active: list[KnownFailure] = []
        self._inactive: list[KnownFailure] = []
        of_other_plugins = []
        shown_by_tests = {
            (k.id, k.where.plugin) for k in (*shipped, *from_user) if k.tests or k.shown_by
        }
        for known in (*shipped, *from_user):
            where, version = known.where, imported_version(known.where.plugin)
            if not version:
                of_other_plugins.append(known)
            elif known.id not in retired:
                # A development build inherits its release's entry, if a test would notice a fix.
                follows = (
                    where.is_followed_by(version) and (known.id, where.plugin) in shown_by_tests
                )
                holds = where.is_listed_for(version) or follows or known.id in carried
                (self._active if holds else self._inactive).append(known)
        listed_here = {known.id for known in (*self._active, *self._inactive)}
        self._inactive += [known for known in of_other_plugins if known.id not in listed_here]

    def refuse_unknown_findings(self, codes: Collection[str]) -> None:
        """Raise `UsageError` if an entry names a finding outside these codes and their kinds.

        A kind is a code up to its dot.
        """
        valid = {LEAK, *codes, *(code.partition(".")[0] for code in codes)}
        for layer in self._layers:
            for known in layer.content.known_failures:
                for name in known.shows.findings:
                    choose(name, valid, "finding", f"{layer.origin}: known failure {known.id}")

    def on(self, backend: Backend, setup: EngineSetup, model: str) -> list[KnownFailure]:
        """Return the active entries that apply to this engine.

        An entry for vLLM or a library applies to all backends, and a plugin's to that plugin's.
        """
        other_plugins = self._plugins - {"vllm", canonicalize_name(backend.plugin)}
        own = (known for known in self._active if known.where.plugin not in other_plugins)
        return self._applying_to(own, backend, setup, model)

    def of_other_versions(
        self, backend: Backend, setup: EngineSetup, model: str
    ) -> list[KnownFailure]:
        """Return the entries that would apply to this engine if another version or plugin ran."""
        return self._applying_to(self._inactive, backend, setup, model)

    def _applying_to(
        self, listed: Iterable[KnownFailure], backend: Backend, setup: EngineSetup, model: str
    ) -> list[KnownFailure]:
        return [
            known
            for known in listed
            if backend.hardware in ((where := known.where).hardware or [backend.hardware])
            and backend.name in (where.backends or [backend.name])
            and setup.mode in (where.modes or [setup.mode])
            and setup.dtype in (where.dtypes or [setup.dtype])
            and model in (where.models or [model])
        ]

    @property
    def own(self) -> list[KnownFailure]:
        """These are the user's entries that are active."""
        return [known for known in self._user_entries if known in self._active]

    def doubts(self, hardware: Collection[str], listed_models: Collection[str]) -> list[str]:
        """Return a notice for each entry of the user's that names no test, or whose package,
        hardware or model is not found.

        That is no error, since the entry may be meant for another machine.
        """
        found = (
            f"{self._origin}: the known failure {known.id} {doubt}"
            for known in self._user_entries
            for doubt in self._doubts_about(known, hardware, listed_models)
        )
        return list(dict.fromkeys(found))

    def _doubts_about(
        self, known: KnownFailure, hardware: Collection[str], listed_models: Collection[str]
    ) -> Iterator[str]:
        where = known.where
        if known.shows.findings and not (known.tests or known.sometimes):
            yield "names no test, so it covers nothing. Give `tests` or `sometimes`."
        if not (where.plugin in self._known_packages or installed_version(where.plugin)):
            installed = map(canonicalize_name, (d.name for d in importlib.metadata.distributions()))
            hint = did_you_mean(where.plugin, {*self._known_packages, *installed})
            yield f"does not apply: {where.plugin!r} is not installed.{hint}"
        for name in set(where.hardware).difference(hardware):
            yield f"names the hardware {name!r}, which no backend has.{did_you_mean(name, hardware)}"
        for name in set(where.models).difference(listed_models):
            yield f"names the model {name!r}, which is not listed.{did_you_mean(name, listed_models)}"


_WITHDRAWN_IDS = ("experts-need-ipex",)
"""The kit once shipped these entries, so an older configuration may still retire them."""


def _with_where(known: KnownFailure, **where: object) -> KnownFailure:
    return known.but(where=known.where.but(**where))
