"""`when` is a Python expression about one request at one of its tokens, such as `request.min_p and
joined`.

It may call `any`, `all`, `len`, `min`, `max`, `sum`, `abs`, `set` and `ceil`. An expression that
raises excuses nothing. It can read these names:

- `request` is the request, and `position` is the index of the token in its answer.
- `others` are the other requests of its phase, and `batch` are those that ran in the same step.
- `joined` and `left` are the requests that began or ended since its previous token. `gone` are all
  that have ended by now, and `earlier` are the test's requests that began before it.
- `preempted` says whether the request has been preempted.
- `draft` is the length of the wholly accepted draft before this token, or 0.
- `used` has the names of the fields that any request of the test sets.
- `role` is `scenario` for the test's own requests, and `baseline` for a run without the setting
  under test. It is `calibration` or `probe` for the kit's requests before and after the test, and
  `workload` while random requests are being chosen.
- `engine` has the sizes `slots` (`max_num_seqs`), `context` (`max_model_len`), `block`, `chunk`
  (`max_num_batched_tokens`), `pool` (KV cache blocks), `window` (of sliding attention) and
  `adapter_slots` (`max_loras`), and the flags `speculates`, `multimodal` and `model_runner_v2`.

Each request has the fields of `Request`, with `images` as a count. It also has its `index`, the
`tokens` that it got, its `cached_tokens`, the number of `chunks` that its prompt took, the `blocks`
that it needs in all, and in `given` the names of the fields that it sets.

A wrongly picked token is excused if `when` holds at that token. A wrong logprob is excused if
`when` has held at any token up to it, because the cause stays in the KV cache. After a crash and
over HTTP, the kit does not know the steps, so all `others` count as having joined, run and left.
"""

# Random workloads do not know the steps either: a request for which a `when` could hold runs alone,
# or loses the fields that the expression names.

import ast
import functools
import math
from collections.abc import Collection, Mapping
from typing import Annotated, Any

import simpleeval
from pydantic import AfterValidator, StringConstraints

from vllm_spyre_tests._base.errors import suggest
from vllm_spyre_tests._records.requests import Request

_OUTPUT_FACTS = ("tokens", "cached_tokens", "chunks")
REQUEST_FACTS = (*Request.model_fields, "index", "given", "blocks", *_OUTPUT_FACTS)
SIZES = ("slots", "context", "block", "chunk", "pool")
ENGINE_FACTS = (*SIZES, "window", "adapter_slots", "speculates", "multimodal", "model_runner_v2")
NEIGHBOURS = ("others", "batch", "joined", "left", "gone")
_TEST_FACTS = ("engine", "used", "role", "earlier")
MOMENT_FACTS = ("request", "position", "preempted", "draft", *_TEST_FACTS, *NEIGHBOURS)
"""The names that `when` may read. A moment is one request at one of its tokens."""
FINDING_FACTS = ("got", "expected", "error", "position", "prompt_position")
_STRING_METHODS = ("startswith", "endswith", "replace", "strip", "lstrip", "rstrip")
_FUNCTIONS = {f.__name__: f for f in (any, all, len, min, max, sum, abs, set, math.ceil)}


class CannotEvaluate(Exception):
    """An expression raised. Its known failure then excuses nothing."""


@functools.cache
def _parsed(expression: str) -> ast.expr:
    return ast.parse(f"({expression}\n)", mode="eval").body


@functools.cache
def names_in(expression: str) -> frozenset[str]:
    """Return every name, attribute and string that the expression mentions."""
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


def _may_read_only(facts: Collection[str]) -> AfterValidator:
    """Return a validator that rejects an expression with bad syntax or an unknown name."""

    def check_names(expression: str) -> str:
        try:
            nodes = list(ast.walk(_parsed(expression)))
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise ValueError(f"{expression!r} is no Python expression: {error}") from None
        names = [node for node in nodes if isinstance(node, ast.Name)]
        valid = {*facts, *_FUNCTIONS, *(n.id for n in names if isinstance(n.ctx, ast.Store))}
        used = [(name.id, valid) for name in names]
        for node in nodes:
            if isinstance(node, ast.Attribute):
                is_on_engine = isinstance(node.value, ast.Name) and node.value.id == "engine"
                used.append(
                    (
                        node.attr,
                        {*(ENGINE_FACTS if is_on_engine else REQUEST_FACTS + _STRING_METHODS)},
                    )
                )
        for name, choices in used:
            if name not in choices:
                raise ValueError(f"unknown name {name!r}. {suggest(name, choices)}")
        return expression

    return AfterValidator(check_names)


_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]
MomentExpression = Annotated[_Text, _may_read_only(MOMENT_FACTS)]
NeighbourExpression = Annotated[_Text, _may_read_only((*MOMENT_FACTS, "other"))]
FindingExpression = Annotated[_Text, _may_read_only(FINDING_FACTS)]
Constant = Annotated[_Text, _may_read_only(())]
