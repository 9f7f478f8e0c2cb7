"""The Python expressions in a known failure. They read facts, and can do nothing else.

`when` is about one request at one of its tokens. It may call `any`, `all`, `len`, `min`, `max`,
`sum`, `abs`, `set` and `ceil`. If it raises, it covers nothing. It reads these names:

- `request`, and the `position` of its generated token.
- `others` are the other requests of its phase, and `batch` those that ran in the same step.
- `joined` and `left` began or ended since its previous token. `gone` have ended by now, and
  `earlier` are the test's requests that began before it.
- `preempted` says whether it has been. `draft` is the length of the wholly accepted draft before
  this token, or 0.
- `used` has the names of the fields that any request of the test sets.
- `role` is `scenario`; or `baseline`, `calibration` or `probe`; or `workload` while one is drawn.
- `engine` has `slots`, `context`, `block`, `chunk`, `pool`, `window`, `adapter_slots`,
  `speculates`, `multimodal` and `model_runner_v2`.

A request has the fields of `Request`, with `images` as a count. It also has its `index`, the
`tokens` that it got, its `cached_tokens`, the number of `chunks` that its prompt took, the `blocks`
that it needs in full, and the names of the fields that it sets as `given`.

A wrong pick is covered if `when` holds at that token. A wrong logprob stays in the KV cache, so it
is covered if `when` has held at any token up to it. For a crash, and over HTTP, the steps are not
known, and every neighbour counts as having joined, run and left. Random workloads keep out of each
`when` in the same cautious way: a request that could meet one runs alone, or loses the fields that
the expression names.
"""

import ast
import functools
import math
from collections.abc import Collection, Mapping
from typing import Annotated, Any

import simpleeval
from pydantic import AfterValidator, StringConstraints

from vllm_spyre_tests._base.errors import suggest
from vllm_spyre_tests._records.requests import Request

_OF_AN_OUTPUT = ("tokens", "cached_tokens", "chunks")
OF_A_REQUEST = (*Request.model_fields, "index", "given", "blocks", *_OF_AN_OUTPUT)
SIZES = ("slots", "context", "block", "chunk", "pool")
OF_THE_ENGINE = (*SIZES, "window", "adapter_slots", "speculates", "multimodal", "model_runner_v2")
NEIGHBOURS = ("others", "batch", "joined", "left", "gone")
_OF_THE_TEST = ("engine", "used", "role", "earlier")
OF_A_MOMENT = ("request", "position", "preempted", "draft", *_OF_THE_TEST, *NEIGHBOURS)
OF_A_FINDING = ("got", "expected", "error", "position", "prompt_position")
_OF_A_TEXT = ("startswith", "endswith", "replace", "strip", "lstrip", "rstrip")
_FUNCTIONS = {f.__name__: f for f in (any, all, len, min, max, sum, abs, set, math.ceil)}


class CannotEvaluate(Exception):
    """An expression raised. Its known failure then covers nothing."""


@functools.cache
def _parsed(expression: str) -> ast.expr:
    return ast.parse(f"({expression}\n)", mode="eval").body


@functools.cache
def names_in(expression: str) -> frozenset[str]:
    """Every name, attribute and string that it mentions."""
    nodes = list(ast.walk(_parsed(expression)))
    return frozenset(
        [node.id for node in nodes if isinstance(node, ast.Name)]
        + [node.attr for node in nodes if isinstance(node, ast.Attribute)]
        + [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    )


def evaluate(expression: str, facts: Mapping[str, Any]) -> Any:
    try:
        evaluator = simpleeval.EvalWithCompoundTypes(functions=dict(_FUNCTIONS), names=facts)
        return evaluator.eval(expression, _parsed(expression))
    except Exception as error:
        raise CannotEvaluate(f"`{expression}` raised {error!r:.200}") from None


def _reading(facts: Collection[str]) -> AfterValidator:
    def reads_only_them(expression: str) -> str:
        try:
            nodes = list(ast.walk(_parsed(expression)))
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise ValueError(f"{expression!r} is no Python expression: {error}") from None
        names = [node for node in nodes if isinstance(node, ast.Name)]
        valid = {*facts, *_FUNCTIONS, *(n.id for n in names if isinstance(n.ctx, ast.Store))}
        used = [(name.id, valid) for name in names]
        for node in nodes:
            if isinstance(node, ast.Attribute):
                of_engine = isinstance(node.value, ast.Name) and node.value.id == "engine"
                used.append(
                    (node.attr, {*(OF_THE_ENGINE if of_engine else OF_A_REQUEST + _OF_A_TEXT)})
                )
        for name, choices in used:
            if name not in choices:
                raise ValueError(f"unknown name {name!r}. {suggest(name, choices)}")
        return expression

    return AfterValidator(reads_only_them)


_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]
OfAMoment = Annotated[_Text, _reading(OF_A_MOMENT)]
OfANeighbour = Annotated[_Text, _reading((*OF_A_MOMENT, "other"))]
OfAFinding = Annotated[_Text, _reading(OF_A_FINDING)]
Constant = Annotated[_Text, _reading(())]
