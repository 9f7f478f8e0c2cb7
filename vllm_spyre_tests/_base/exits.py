"""The exit codes, which are pytest's.

- 0: It passed, known failures aside. With `--budget`, what ran passed.
- 1: A check failed, a claim was contradicted, or `doctor` found a problem.
- 2: It was interrupted, a planned test has no result, or `judge` was given part of a run.
- 3: The disk refused part of the report, or `--junitxml`.
- 4: The usage, the configuration or an input is wrong.
- 5: Nothing failed, but something that was asked for was not checked.

A run that exits with 5 names the cause. No test checked a token and came to a verdict, though
liveness-only and `--record-only` runs need only run. Or `--setup-only` or `--setup-plan` was given.
Or a backend or a model that was named judged no token, even if another did. Or a file given with
`--prompts` or `--scenario` has no checked test. Or the run has a [blind spot](#blind-spots).
"""

PASSED = 0
FAILED = 1
INCOMPLETE = 2
UNWRITTEN = 3
"""The disk refused part of the report."""
BAD_USAGE = 4
NOTHING_CHECKED = 5
BISECT_SKIPS, BISECT_STOPS = 125, 128
"""For `git bisect run`."""
