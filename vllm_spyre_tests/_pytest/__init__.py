"""The wiring into pytest."""
