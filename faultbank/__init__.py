"""Planted faults that prove that the kit can fail. Run them with `python -m faultbank`."""
