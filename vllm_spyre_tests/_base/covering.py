"""A covering array is a short list of rows in which every pair of values meets at least once.

Each row has one value for each factor, such as `{"mode": "prefix", "dtype": "float16"}`. At a
strength of 3, every triple of values meets. The library covertable makes the rows.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from vllm_spyre_tests._base.cache import shared_cache
from vllm_spyre_tests._base.packages import installed_version

Row = dict[str, str]
Value = tuple[str, str]
"""A factor's name, and one of its values."""
Meeting = tuple[Value, ...]
"""The values of a pair or a triple, in sorted order."""


def pairwise(dimensions: Mapping[str, Sequence[str]], seed: int = 0) -> list[Row]:
    """Return rows, each with one value per dimension, that together hold every pair of values.

    The same dimensions and seed always give the same rows.
    """
    return covering_array(dimensions, seed=seed)


def covering_array(
    factors: Mapping[str, Sequence[str]],
    forbidden: Collection[Meeting] = (),
    strength: int = 2,
    seed: int = 0,
) -> list[Row]:
    """Return rows that hold every meeting of `strength` values, and no `forbidden` pair."""
    listed = {name: list(values) for name, values in factors.items()}
    if len(listed) <= strength:
        every = (dict(zip(listed, v, strict=True)) for v in itertools.product(*listed.values()))
        return [row for row in every if meetings_in(row, 2).isdisjoint(forbidden)]
    question = [
        [*listed.items()],
        sorted(forbidden),
        strength,
        seed,
        installed_version("covertable"),
    ]
    if (rows := shared_cache().get(question)) is None:
        from covertable.main import Controller

        constraints = list(_constraints(forbidden))
        rows = Controller(listed, strength, salt=str(seed), constraints=constraints).make()
        shared_cache().put(question, rows)
    return [{name: row[name] for name in listed} for row in rows]


def _constraints(forbidden: Collection[Meeting]) -> Iterable[dict[str, object]]:
    """Yield covertable's form of the rule "with this value, that factor has none of those"."""
    ruled_out = defaultdict[tuple[Value, str], list[str]](list)
    for first, (factor, value) in sorted(forbidden):
        ruled_out[first, factor].append(value)
    for ((name, value), factor), values in ruled_out.items():
        has_one = {"operator": "in", "left": factor, "values": values}
        conditions = [
            {"operator": "ne", "left": name, "value": value},
            {"operator": "not", "condition": has_one},
        ]
        yield {"operator": "or", "conditions": conditions}


def meetings_in(row: Mapping[str, str], strength: int) -> set[Meeting]:
    return set(itertools.combinations(sorted(row.items()), strength))


def describe(meeting: Meeting) -> str:
    return " + ".join(f"{factor}={value}" for factor, value in meeting)
