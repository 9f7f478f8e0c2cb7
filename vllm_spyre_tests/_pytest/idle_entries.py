"""The user's known failures whose patterns match no test."""

import difflib
import re
from collections.abc import Iterator, Sequence

import pytest

from vllm_spyre_tests._config.settings import Settings
from vllm_spyre_tests._data.known_failures import matches
from vllm_spyre_tests._pytest.items import takes_input, test_name
from vllm_spyre_tests._pytest.options import SUITE


def notices(settings: Settings, collected: Sequence[pytest.Item]) -> Iterator[str]:
    """`collected` is from before any selection. A test of the suite that is not there gives no notice."""
    if not settings.known_failures.own:
        return
    names = {test_name(item) for item in collected}
    sources = "".join(path.read_text("utf-8") for path in SUITE.glob("test_*.py"))
    seen = {item.name.partition("[")[0] for item in collected if not takes_input(item)}
    unseen = set(re.findall(r"def (test_\w+)", sources)) - seen
    for known in settings.known_failures.own:
        for pattern in (*known.tests, *known.sometimes):
            if any(matches(pattern, name) for name in names):
                continue
            meant = {name for name in seen | unseen if matches(pattern.partition("[")[0], name)}
            if meant & unseen and not meant & seen:
                continue
            nearest = difflib.get_close_matches(pattern, sorted(names | unseen), n=1)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            yield f"{settings.file}: in the known failure {known.id}, {pattern!r} matches no test.{hint}"
