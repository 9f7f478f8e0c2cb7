"""Starts engines, runs and records tests on them, and has those judged. `session.py` is the way in."""
