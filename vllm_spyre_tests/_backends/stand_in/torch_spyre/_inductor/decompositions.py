"""The stand-in runs each operation whole, so it decomposes none."""

spyre_decompositions: dict[object, object] = {}
