"""Writes the generated pages of `docs/reference/`. Run `python -m docs.generate` after a change."""
