"""The commands exit with the same codes as pytest.

- 0: The run passed, known failures aside. With `--budget`, what ran passed.
- 1: A check failed, a claim of support was contradicted, or the command `doctor` found a problem.
- 2: The run was interrupted, a planned test has no result, or the command `judge` was given only
  part of a stored run.
- 3: Part of the report, or the file of `--junitxml`, could not be written.
- 4: The usage, the configuration or an input is wrong.
- 5: Nothing failed, but something that was asked for was not checked.

A run that exits with 5 names the cause, which is one of these:

- No test checked a token and came to a verdict. Where nothing is compared with Hugging Face, as
  under the setting `liveness_only` or with `--record-only`, it is enough that the tests run.
- `--setup-only` or `--setup-plan` was given.
- No token was judged for one of the backends or models that you named.
- A file given with `--prompts` or `--scenario` has no checked test.
- The run has a [blind spot](#blind-spots), something that it had to check and could not see.
"""

PASSED = 0
FAILED = 1
INCOMPLETE = 2
REPORT_NOT_WRITTEN = 3
BAD_USAGE = 4
NOTHING_CHECKED = 5
BISECT_SKIPS, BISECT_STOPS = 125, 128
"""These codes tell `git bisect run` to skip a commit, and to stop."""
