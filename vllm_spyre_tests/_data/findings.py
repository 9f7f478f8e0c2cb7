"""What a check can find wrong. Programs go by the code and the fields, and people by the message."""

from typing import Literal, get_args

from vllm_spyre_tests._data.base import Record

Code = Literal[
    "logprob.value",
    "logprob.mean",
    "logprob.top",
    "logprob.invalid",
    "logprob.slope",
    "logprob.noise",
    "logprob.prompt",
    "token.pick",
    "token.seed",
    "distribution",
    "constraint",
    "length.long",
    "length.short",
    "finish",
    "text",
    "prompt",
    "output.missing",
    "output.extra",
    "output.malformed",
    "output.abort",
    "output.disconnect",
    "refusal.unexpected",
    "refusal.missing",
    "refusal.error",
    "usage",
    "vector.value",
    "vector.invalid",
    "vector.noise",
    "compilation",
    "schedule.limit",
    "schedule.volume",
    "schedule.padding",
    "schedule.ended",
    "schedule.unfilled",
    "schedule.starved",
    "blocks",
    "growth",
    "metrics",
    "isolation",
    "start",
    "mode",
    "crash",
    "hang",
    "hang.dropped",
    "hang.stalled",
    "hang.overrun",
    "assertion",
    "error",
]
"""Stored files and known failures name these, so none is ever renamed. Before the dot is its kind."""
CODES: tuple[Code, ...] = get_args(Code)
LEAK = "leak"
"""The kind that a verdict gives to whatever is found in the probe after a test."""
KINDS = (*dict.fromkeys(code.partition(".")[0] for code in CODES), LEAK)
NOT_STARTED = ("start", "mode")
"""The kinds which say that the engine asked for never ran."""
BREAKDOWNS = (*NOT_STARTED, "crash", "hang")


class Finding(Record):
    """One thing that is wrong."""

    code: Code
    message: str
    request: int | None = None
    sample: int = 0
    position: int | None = None
    """The index of the generated token."""
    prompt_position: int | None = None
    """That of the prompt's token, for `logprob.prompt`."""
    words: str = ""
    """The engine's own: its exception, its refusal, or the name of its container or metric."""
    got: str | int | None = None
    expected: str | int | None = None
    """For `text`, the two texts. For `metrics`, the count and the nearest right one."""

    @property
    def kind(self) -> str:
        return self.code.partition(".")[0]
