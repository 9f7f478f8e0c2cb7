"""A backend holds all that is specific to a plugin, a version or a kind of device."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submodules=[
        "by_plugin",
        "cards",
        "core",
        "locks",
        "native",
        "platform",
        "registry",
        "spyre",
        "spyre_inference",
        "supported",
    ],
    submod_attrs={"platform": ["Platform"], "on_cards": ["STAND_IN"]},
)
