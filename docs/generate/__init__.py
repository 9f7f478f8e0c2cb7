"""Writes `docs/reference/` from the code. Run `python -m docs.generate` after a change."""
