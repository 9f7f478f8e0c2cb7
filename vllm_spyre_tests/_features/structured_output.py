"""Structured output. The checks `grammar` and `pick` hold an answer to its constraint.

Under a grammar, the logprobs of the legal tokens are compared with one another, and the pick must
beat each token that is surely legal. Those are the ones that the engine lists after its mask, and
those that every implementation allows: printable ASCII under a choice, a regex, `json_object`, or a
schema of plain types, enums, arrays and properties. Draws are replayed or held to their cut-offs,
but not tested as a distribution.

A regex may have 100,000 parts, with its counted repeats written out, and matching one output may
take 2 s of processor time. A scenario file with an invalid or oversized constraint is refused. In a
stored transcript, or when a match runs out of time, the test is inconclusive. A schema's `$ref` is
never fetched.
"""

import re
from typing import Annotated, Any, Self

from pydantic import model_validator

from vllm_spyre_tests._base.record import Record, Table
from vllm_spyre_tests._features.base import (
    EngineSpec,
    Feature,
    HttpCall,
    Listed,
    OfflineCall,
    Reference,
)

_MOST_STEPS = 100_000
"""The library writes a counted repeat out in full, so `a{1000000000}` would take all memory."""
_PART = re.compile(
    r"\(\?#[^)]*\)|\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\{(\d{1,18})(?:,\d*)?\}|.", re.DOTALL
)


class Constraint(Record):
    """Structured output: exactly one of a list of choices, a regex, a schema, or any object."""

    choice: tuple[str, ...] | None = None
    regex: str | None = None
    json_schema: Table | None = None
    json_object: bool = False

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if len(self.compact()) != 1:
            raise ValueError("give exactly one of choice, regex, json_schema and json_object")
        return self

    def for_vllm(self) -> dict[str, Any]:
        return {key.removesuffix("_schema"): value for key, value in self.compact().items()}


class StructuredOutput(Feature):
    """A request may have one constraint."""

    constraint: Annotated[Constraint | None, Listed("structured_output")] = None

    def offline(self, call: OfflineCall) -> None:
        if not self.constraint:
            return
        from vllm import sampling_params as vllm

        kind = self.constraint.for_vllm()
        if hasattr(vllm, "StructuredOutputsParams"):
            call.params["structured_outputs"] = vllm.StructuredOutputsParams(**kind)
        else:
            call.params["guided_decoding"] = vllm.GuidedDecodingParams(**kind)

    def http(self, call: HttpCall) -> None:
        if self.constraint:
            call.params["structured_outputs"] = self.constraint.for_vllm()

    def problem(self, spec: EngineSpec, reference: Reference) -> str | None:
        return problem_with(self.constraint) if self.constraint else None


def problem_with(constraint: Constraint) -> str | None:
    """Why it cannot be judged at all, found out before any time goes into it."""
    # Imported late, because they are slow to load and few scenarios need them.
    import jsonschema
    import regex

    if constraint.choice == ():
        return "constraint has no choice"
    if _written_out(constraint.regex or "") > _MOST_STEPS:
        return f"constraint has a regex of over {_MOST_STEPS:,} parts, with its repeats written out"
    try:
        regex.compile(constraint.regex or "")
    except Exception as error:  # its parser has other ways to fail than its own error
        return f"constraint has an invalid regex: {error}"
    try:
        schema = constraint.json_schema or {}
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except Exception as error:
        return f"constraint has an invalid schema: {getattr(error, 'message', error)}"
    return None


def _written_out(pattern: str) -> int:
    if len(pattern) > _MOST_STEPS:
        return len(pattern)
    open_groups, last = [0], 0
    for part in _PART.finditer(pattern):
        if part[0] == "(":
            open_groups.append(0)
            continue
        if part[0].isspace() or part[0].startswith("(?#"):  # a repeat may reach across these
            continue
        if part[0] == "+":
            last *= 2
        elif part[1]:
            last *= int(part[1]) + 1
        else:
            last = open_groups.pop() if part[0] == ")" and len(open_groups) > 1 else 1
        open_groups[-1] += last
        if last > _MOST_STEPS:
            break
    return sum(open_groups)
