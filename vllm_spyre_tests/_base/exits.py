"""The exit codes, which are pytest's."""

PASSED = 0
FAILED = 1
INCOMPLETE = 2
UNWRITTEN = 3
"""The disk refused part of the report."""
BAD_USAGE = 4
NOTHING_CHECKED = 5
BISECT_SKIPS, BISECT_STOPS = 125, 128
"""For `git bisect run`."""
