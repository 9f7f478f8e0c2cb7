"""This package starts engines, and runs, records and judges tests. Begin at `session.py`."""
