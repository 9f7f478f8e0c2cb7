"""Read the manual's examples, and hold its examples of output to real runs."""

import re

from tests.kit import ROOT

DOCS = ROOT / "docs"
_VARYING = re.compile(r"\b[0-9a-f]{8}\b|-?\d[\d,]*(\.\d+)?(e[-+]\d+)?")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def _words(text):
    return " ".join(_VARYING.sub("#", text).split())


def assert_shown(page, number, output):
    """Each line of a page's example is in the output, but for its numbers and its spacing."""
    lines = [line for line in blocks(page, "text")[number].splitlines() if line.strip() != "..."]
    assert [line for line in lines if _words(line) not in _words(output)] == []
