"""A stand-in for torch-spyre, the library through which spyre-inference reaches a card.

Only engines of the backend `rehearsal` import it. It adds the device `spyre` to torch, and computes
that device's operations on CPU in the card's number format.
"""

import functools


@functools.cache
def _autoload() -> None:
    """Add the device, its collectives and its compiler. The plugin's worker calls this."""
    from . import collectives, compiler, device

    device.register()
    collectives.register()
    compiler.register()
