"""Counts the entries that an engine holds. Its resident memory would be too noisy."""

import sys
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Any

_CONTAINERS = (dict, list, set, deque)
_DEEPEST = 5
_NOT_ENTERED = ("block_pool", "tokenizer")
"""A pool keeps what it has cached, up to its own size."""


def container_sizes(parts: Mapping[str, Any], plugin: str) -> dict[str, int]:
    """By path, from these objects and from the globals of the package `plugin`."""
    packages, seen = {"vllm", plugin}, set[int]()
    own = [name for name in sys.modules if name.partition(".")[0] == plugin != "vllm"]
    roots = {**parts, **{name: sys.modules[name] for name in own}}

    def is_new_and_theirs(value: Any) -> bool:
        package = str(type(value).__module__).partition(".")[0]
        return package in packages and not isinstance(value, type) and id(value) not in seen

    def walk(path: str, holder: Any, depth: int) -> Iterator[tuple[str, int]]:
        members = {**vars(type(holder)), **getattr(holder, "__dict__", {})}
        for name, value in members.items():
            if name.startswith("__") or name in _NOT_ENTERED or id(value) in seen:
                continue
            if isinstance(value, _CONTAINERS) and not (isinstance(value, deque) and value.maxlen):
                seen.add(id(value))
                yield f"{path}.{name}", _entries(value)
            for part in value if isinstance(value, (list, tuple)) else [value]:
                if depth < _DEEPEST and is_new_and_theirs(part):
                    seen.add(id(part))
                    yield from walk(f"{path}.{name}", part, depth + 1)

    sizes = Counter[str]()  # the objects in one list share their paths
    for name, root in roots.items():
        for path, size in walk(name, root, 1):
            sizes[path] += size
    return sizes


def _entries(container: Any) -> int:
    inner = container.values() if isinstance(container, dict) else container
    return len(container) + sum(len(part) for part in list(inner) if isinstance(part, _CONTAINERS))
