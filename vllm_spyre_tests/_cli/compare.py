"""`compare` reads two report folders, and tells how the runs differ. It needs no model and no vLLM.

```sh
vllm-spyre-tests compare before after
```

Its first line says what was fixed, what broke and what still fails. It then prints what changed,
writes all of it to `compare.html`, and on GitHub adds it to the job summary. Give both runs the
same options, since a test can hit the cache that an earlier one filled. These count as worse:

- A test newly fails or no longer passes, or it had a verdict and is now skipped, inconclusive or
  absent.
- A test's largest error has doubled, and has grown by a tenth of its limit. A move under a
  hundredth of the limit is not even shown. Only offline tests with no unseeded sampling, grammar or
  image are compared.
- An offline test needs more steps, or gets fewer cache hits, for the same tokens. Tests with a
  grammar, an image, or a length that depends on unseeded sampling are left out.
- Between two runs of `qualify`, the verdict is worse, or a figure's interval lies wholly on the
  worse side of the earlier one. A time must also be a tenth longer at two loads or a fifth at one,
  and more if the machine was busier. Speed is compared only on the same kind and number of
  processors and devices.

A greedy or seeded request that gives other tokens is shown, but does not count as worse, since a
near tie may fall either way.

The last line is `identical`, `changed` or `better` (exit code 0), `worse` (1), `incomplete` if a
run was cut short or has lost a test's file in `transcripts/` (2), or `nothing to compare` (5). A
folder with no report, or one that was recorded and not judged, gives 4.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from vllm_spyre_tests._base import exits, files
from vllm_spyre_tests._base.log import escape_for_terminal
from vllm_spyre_tests._config.files import path_from
from vllm_spyre_tests._report import html, stored, text
from vllm_spyre_tests._report.comparison import Comparison
from vllm_spyre_tests._report.ownership import COMPARISON, refuse_to_replace_others

_EXITS = {
    "worse": exits.FAILED,
    "incomplete": exits.INCOMPLETE,
    "nothing to compare": exits.NOTHING_CHECKED,
}
_COLOURS = {"worse": "bad", "identical": "good", "better": "good"}
_MAX_CHANGES_SHOWN = 5
"""The terminal and the job summary show this many changes of each kind. The page has them all."""


def run(arguments: argparse.Namespace) -> int:
    before, after = (path_from(name, Path.cwd()) for name in (arguments.before, arguments.after))
    comparison = Comparison(stored.read(before), stored.read(after))
    headline, table = comparison.headline, comparison.table()
    remarks = [*_some_changes(comparison), *comparison.remarks()]
    lines = [comparison.story, "", *text.aligned(table, figures=range(1, 5)), "", *remarks]
    print(escape_for_terminal("\n".join(lines)))
    title = f"vllm-spyre-tests compare: {headline}. {text.plain(comparison.story)}"
    text.add_to_job_summary(title, [table], remarks)

    code = _EXITS.get(headline, exits.PASSED)
    status = _COLOURS.get(headline, "unsure"), headline.capitalize()
    page = (path_from(arguments.report, Path.cwd()) if arguments.report else after) / COMPARISON
    refuse_to_replace_others(page.parent, (COMPARISON,))
    try:
        files.write_atomically(
            page, html.render("comparison.html", comparison=comparison, status=status)
        )
        print(escape_for_terminal(f"report: {page}"))
    except OSError as error:
        print(escape_for_terminal(f"{page}: cannot write: {error.strerror}"))
        code = code or (exits.REPORT_NOT_WRITTEN if arguments.report else exits.PASSED)
    print(headline)
    return code


def _some_changes(comparison: Comparison) -> Iterator[str]:
    """Yield the first few changes of each kind, such as "tokens, changed" or "error, worse"."""
    kinds = defaultdict[str, list[tuple[str, str]]](list)
    for change in comparison.changes:
        kinds[f"{change.aspect}, {change.direction}"].append((change.test, change.text))
    kinds["still failing"] = [
        (n, entry.first_line) for n, entry in comparison.still_failing.items()
    ]
    for kind, changes in kinds.items():
        for test, words in changes[:_MAX_CHANGES_SHOWN]:
            yield f"{kind}: {test.rpartition('::')[2]}: {words}"
        if len(changes) > _MAX_CHANGES_SHOWN:
            yield f"{kind}: ... and {len(changes) - _MAX_CHANGES_SHOWN} more"
