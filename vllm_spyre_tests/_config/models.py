"""Each kind of hardware has its own list of models, which the configuration can edit.

A `models` list replaces the default one. Without it, the hardware sections edit the defaults. The
hardware is `cpu`, `gpu`, `spyre`, or what an added backend declares.

A setting directly under `[hardware.NAME]` applies to each model that does not set it, and
`override` wins over both. Tables merge key by key. A replacement inherits nothing from the model
that it replaces. Models named with `--model` or in the environment take their settings from the
file, and are never replaced or dropped.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from vllm_spyre_tests._base.errors import UsageError, choose
from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._base.terms import Tolerance
from vllm_spyre_tests._config.files import Layer, path_from
from vllm_spyre_tests._config.schema import LISTS_OF_FOLDERS, Hardware, ModelEntry, ModelSettings
from vllm_spyre_tests._models import contents, locate

_DEFAULTS_ORIGIN_PREFIX = "default ["
ModelOrigin = Literal["default", "adjusted", "user"]
"""A model is one of the kit's defaults, a default with some settings changed, or the user's own.

A model also counts as the user's if the user has said which tests it gets.
"""


@dataclass
class Model:
    """A model's settings. `origins` says where each key that was given came from."""

    entry: ModelEntry
    origins: dict[str, str] = field(default_factory=dict)
    general: set[str] = field(default_factory=set)
    """These settings are inherited from `[hardware.NAME]`, and not set for this model itself."""

    @property
    def origin(self) -> ModelOrigin:
        changed = {
            key
            for key, origin in self.origins.items()
            if not origin.startswith(_DEFAULTS_ORIGIN_PREFIX)
        }
        if changed & {"id", "tests"}:
            return "user"
        return "adjusted" if changed else "default"

    def apply(self, settings: ModelSettings, layer: Layer, section: str) -> None:
        """Lay `settings` on top. Tables merge key by key, and all else is replaced."""
        changes = {}
        for key in settings.model_fields_set & ModelSettings.model_fields.keys():
            changes[key] = _merged(getattr(self.entry, key), getattr(settings, key))
            self.origins[key] = f"{layer.origin} {section}"
            (self.general.add if isinstance(settings, Hardware) else self.general.discard)(key)
        if reference := changes.get("reference"):
            changes["reference"] = located(reference, layer)
        for key in changes.keys() & LISTS_OF_FOLDERS:
            changes[key] = [str(path_from(name, layer.folder)) for name in changes[key]]
        self.entry = self.entry.but(**changes)


def _merged(old: Any, new: Any) -> Any:
    if isinstance(new, Record):
        return old.but(**{key: getattr(new, key) for key in new.model_fields_set})
    return old | new if isinstance(new, dict) else new


def located(name: str, layer: Layer) -> str:
    """Normalise a model's id: an absolute path for a folder, and hyphens for a built-in."""
    if prefix := locate.prefix_of(name):
        return prefix + located(name.removeprefix(prefix), layer)
    path = path_from(name, layer.folder)
    is_folder = name.startswith((".", "~", "/")) or contents.config_file(path).exists()
    if is_folder:
        return str(path)
    hyphened = name.replace("_", "-")
    return hyphened if hyphened in locate.BUILT_IN else name


_Listed = tuple[ModelEntry, Layer, str]
"""A model's entry, the file that lists it, and the section of that file."""


def for_hardware(
    hardware: str, layers: Sequence[Layer], named: Sequence[str], naming_layer: Layer
) -> list[Model]:
    """Return the models for this hardware, with every override applied.

    `layers` go from the kit's defaults to the user's file, and the last `models` list is the base.
    Models `named` on the command line or in the environment are never replaced or dropped.
    `naming_layer` says where they were named, and which folder their paths start from.
    """
    defaults, user = layers[0], layers[-1]
    sections = [(x, x.content.hardware.get(hardware, Hardware())) for x in layers]
    if hardware not in defaults.content.hardware:
        sections[0] = defaults, defaults.content.hardware["other"]
    label = f"[hardware.{hardware}]"
    first = max(n for n, layer in enumerate(layers) if layer.content.models is not None)
    base, editors = layers[first], sections[first:]
    listed: list[_Listed] = [(entry, base, "[[models]]") for entry in base.content.models or ()]
    _refuse_repeats(listed)
    edited = _edit(listed, editors, label)
    known = {_key(item): item for item in (*listed, *edited)}
    by_id = {_id(item): item for item in (*listed, *edited)}
    shipped = {entry.id: entry.kind for entry in defaults.content.models or ()}

    if named:
        configured = [(e, layer, s) for e, layer, s in known.values() if layer is not defaults]
        edited = []
        for name in named:
            path = located(name, naming_layer)
            unconfigured = ModelEntry(
                id=path, **({"kind": shipped[path]} if path in shipped else {})
            )
            found = [item for item in configured if {name, path} & _names(item)]
            edited += found or [(unconfigured, naming_layer, "")]

    models = {}
    for item in edited:
        entry, layer, section = item
        model = models[_key(item)] = Model(ModelEntry(id=_id(item), name=entry.name))
        model.origins["id"] = naming_layer.origin if named else f"{layer.origin} {section}"
        for source, settings in sections:
            model.apply(settings, source, label)
        model.apply(entry, layer, section)
    for layer, edits in sections:
        for name, override in edits.override.items():
            name = name if name in known else located(name, layer)
            if layer is user:
                valid = {*known, *by_id, *models, *shipped}
                choose(name, valid, "model", f"{user.origin}: {label} override")
            for model in models.values():
                if name in (model.entry.id, model.entry.name):
                    model.apply(override, layer, f"{label} override")
    for model in models.values():
        _refuse_reference_without_limit(model)
    return list(models.values())


def _id(item: _Listed) -> str:
    entry, layer, _ = item
    return located(entry.id, layer)


def _key(item: _Listed) -> str:
    entry, _, _ = item
    return entry.name or _id(item)


def _names(item: _Listed) -> set[str]:
    """Return the names that select this entry.

    An id selects all of a model's entries, and a `name` only one.
    """
    return {_id(item), _key(item)}


def _refuse_repeats(listed: list[_Listed]) -> None:
    first: dict[str, ModelEntry] = {}
    for item in listed:
        entry, layer, section = item
        if first.setdefault(_key(item), entry) != entry:
            raise UsageError(
                f"{layer.origin}: {section} lists {entry.name or entry.id} twice, with different "
                "settings. Give each a `name` of its own"
            )


def _edit(
    listed: list[_Listed], editors: Sequence[tuple[Layer, Hardware]], label: str
) -> list[_Listed]:
    """Apply `replace`, `drop` and `add` of each hardware section to the list.

    An edit may name a model as it was listed, or as an earlier file replaced it.
    """
    rows = [(_names(item), item) for item in listed]
    valid = {name for names, _ in rows for name in names}

    def meant(name: str, layer: Layer, where: str) -> str:
        return name if name in valid else choose(located(name, layer), valid, "model", where)

    for layer, section in editors:
        where = f"{layer.origin}: {label}"
        for name, entry in section.replace.items():
            name = meant(name, layer, f"{where} replace")
            new = (entry, layer, f"{label} replace")
            rows = [(ids | _names(new), new) if name in ids else (ids, old) for ids, old in rows]
        valid |= {name for _, item in rows for name in _names(item)}
        for name in section.drop:
            name = meant(name, layer, f"{where} drop")
            rows = [(ids, item) for ids, item in rows if name not in ids]
        added = [(entry, layer, f"{label} add") for entry in section.add]
        _refuse_repeats(added)
        rows += [(_names(item), item) for item in added]
        valid |= {name for item in added for name in _names(item)}
    return [item for _, item in rows]


def _refuse_reference_without_limit(model: Model) -> None:
    """Raise if a model is compared with another's weights and has no tolerance but `noise`."""
    entry = model.entry
    if (
        entry.reference
        and entry.tolerance.but(noise=None) == Tolerance()
        and not entry.liveness_only
    ):
        raise UsageError(
            f"{model.origins['reference']}: {entry.id} is judged against another model's weights, "
            "so it needs a limit of its own, such as tolerance = { probability = 0.17 }"
        )
