"""Translations of what users stored in an earlier format into the current one.

Most of this is about known failures. `known_failures.py` describes the current keys (`where`,
`when` and `shows`), and `conditions.py` the names in a `when`. A leak is a fault that shows in the
probe, the plain requests after a test. A pick is the engine's choice of a token.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Self

from pydantic import field_validator, model_validator

from vllm_spyre_tests._base.errors import UsageError, suggest
from vllm_spyre_tests._base.record import Record, validate
from vllm_spyre_tests._records.requests import LOGIT_SETTINGS, SETTINGS

_WHERE_KEYS = {"plugin", "versions", "hardware", "backends", "modes", "models", "dtypes"}
_OTHER_FIELDS = ("logprobs", "ignore_eos", "arrives_at", "aborted_at", "cache_salt", "images")
_FIELDS = (*SETTINGS, *_OTHER_FIELDS, "prompt_logprobs", "adapter")
_KINDS_WITH_A_MESSAGE = {
    "start",
    "crash",
    "hang",
    "refusal",
    "compilation",
    "schedule",
    "growth",
    "metrics",
}
"""In format 1, `message` applied to these kinds of finding, on whichever request they showed."""
_SITUATIONS = {
    "next_turn_at_edge": "any(r.tokens and len(r.prompt + r.tokens) % engine.block == 0 and "
    "request.prompt[: len(r.prompt + r.tokens)] == r.prompt + r.tokens for r in earlier)",
    "abort_with_blocks_to_come": "request.aborted_at is not None and (len(request.prompt) > "
    "engine.chunk or request.blocks > request.n * ceil(len(request.prompt) / engine.block))",
    "batch_past_the_pool": "engine.pool and others and "
    "request.blocks + sum(r.blocks for r in others if r.index != request.index) >= engine.pool",
    "seed_in_a_scarce_pool": "request.seed is not None and engine.pool",
    "seed_in_chunks": "request.seed is not None and (others or len(request.prompt) > engine.chunk)",
    "no_adapter_beside_full_slots": "not request.adapter and 'adapter' in used",
    "prompt_logprobs_with_adapters": "request.prompt_logprobs is not None and engine.adapter_slots",
    "min_tokens_with_drafts": "request.min_tokens and engine.speculates",
    "top_k_with_drafts": "request.top_k and engine.speculates",
}
"""In format 1, `avoid` could name these situations besides a request's fields."""


class _Entry(Record):
    """A known failure of format 1. The fields that move to `where` are validated there."""

    id: str
    plugin: str
    versions: str = ""
    reason: str
    tests: tuple[str, ...]
    sometimes: tuple[str, ...] = ()
    findings: tuple[str, ...]
    message: str = ""
    symptom: str = ""
    settings: tuple[str, ...] = ()
    in_every_request: bool = False
    hardware: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()
    modes: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    avoid: tuple[str, ...] = ()
    avoid_in_batches: tuple[str, ...] = ()

    @field_validator("settings", "avoid", "avoid_in_batches")
    @classmethod
    def _are_fields(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name not in (valid := (*_FIELDS, *_SITUATIONS)):
                raise ValueError(f"unknown field {name!r}. {suggest(name, valid)}")
        return names

    @model_validator(mode="after")
    def _names_its_models(self) -> Self:
        if self.in_every_request and not self.models:
            raise ValueError("in_every_request needs the models that it is about")
        return self


def known_failures_of_format_1(given: dict[str, Any], index: int) -> list[dict[str, Any]]:
    """Return an entry for each behaviour that the old entry covered, and each that it avoided."""
    try:
        old = validate(_Entry, given, f"[{index}]")
    except UsageError as error:
        raise ValueError(str(error)) from None
    common = {"id": old.id, "reason": old.reason, "where": old.model_dump(include=_WHERE_KEYS)}
    tests = {"tests": old.tests, "sometimes": old.sometimes}
    entries = [common | tests | behaviour for behaviour in _behaviours(old)]
    avoided = [_SITUATIONS.get(name) or _sets_any([name]) for name in old.avoid]
    avoided += [f"others and ({_sets_any([name])})" for name in old.avoid_in_batches]
    entries += [common | {"when": when, "shows": {"findings": []}} for when in avoided]
    return entries or [common | tests | {"shows": {"findings": []}}]


def _behaviours(old: _Entry) -> Iterator[dict[str, Any]]:
    def shows(kinds: Iterable[str], *texts: str, **more: Any) -> dict[str, Any]:
        message = [text for text in (old.symptom, *texts) if text]
        return {"shows": {"findings": list(kinds), "message": message, **more}}

    everywhere = {"when": "True"} if old.in_every_request else {}
    if worded := [kind for kind in old.findings if kind in _KINDS_WITH_A_MESSAGE]:
        yield everywhere | shows(worded, old.message)
    causes, without_adapter = _causes(old), "no_adapter_beside_full_slots" in old.avoid
    for kinds in ({*old.findings} - _KINDS_WITH_A_MESSAGE - {"leak"}, {*old.findings} & {"leak"}):
        if not kinds:
            continue
        if everywhere or not (causes or without_adapter):
            yield everywhere | shows(sorted(kinds))
            continue
        role = "probe" if "leak" in kinds else "scenario"
        reach = "not request.adapter" if without_adapter else _is_affected_by(causes)
        if causes == list(LOGIT_SETTINGS):  # a test with no such setting is covered as a whole
            reach += f" or not any(name in used for name in {LOGIT_SETTINGS})"
        yield {"when": f"role == {role!r} and ({reach})"} | shows(sorted(kinds))
        logit_causes = [name for name in causes if name in LOGIT_SETTINGS]
        if logit_causes and (picks := kinds & {"token", "leak"}):
            yield shows(sorted(picks), as_if=_as_if_from_a_neighbour(logit_causes))


def _causes(old: _Entry) -> list[str]:
    """Return the fields that cause the fault. An entry that names no field, and only wrong picks,
    means any setting that changes the logits.
    """
    named = {*(old.settings or (*old.avoid, *old.avoid_in_batches))} - _SITUATIONS.keys()
    if named or not {*old.findings} <= {"token", "distribution", "start", "crash", "hang"}:
        return sorted(named)
    return list(LOGIT_SETTINGS)


def _sets_any(names: Iterable[str]) -> str:
    return " or ".join(f"{name!r} in request.given" for name in names)


def _is_affected_by(causes: list[str]) -> str:
    """Return a `when` that holds for a request which sets one of these fields.

    It also holds if another request of the test sets one, though a seed reaches only requests that
    sample. Another request's logit settings are left to `_as_if_from_a_neighbour`.
    """
    anywhere = [
        "request.temperature and 'seed' in used" if name == "seed" else f"{name!r} in used"
        for name in causes
        if name not in LOGIT_SETTINGS
    ]
    return " or ".join([_sets_any(causes), *anywhere])


def _as_if_from_a_neighbour(names: list[str]) -> dict[str, str]:
    """Return an `as_if`, which excuses a token that is right under another request's settings.

    A leaked `min_tokens` masks the other request's stop ids until that request has its minimum.
    """
    as_if = {name: f"other.{name} if {name!r} in other.given else request.{name}" for name in names}
    if "min_tokens" in names:
        as_if["min_tokens"] = "request.max_tokens if other.min_tokens else 0"
        as_if["stop_token_ids"] = "(other if other.min_tokens else request).stop_token_ids"
    return as_if


def with_skip_cause(recording: dict[str, Any]) -> dict[str, Any]:
    """Add `skip_cause` to a recording from before format 4, where only `skipped` told the cause."""
    if recording.get("format") not in (1, 2, 3):
        return recording
    reason = str(recording.get("skipped"))
    if reason.startswith("the kit could not make this model"):
        return recording | {"skip_cause": "unusable model"}
    if "does not support the architecture" in reason:
        return recording | {"skip_cause": "unsupported architecture"}
    return recording
