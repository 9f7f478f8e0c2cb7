"""What a check can find wrong. Programs go by the code and the fields, and people by the message.

A code never changes, and its kind is the part before the dot. These need more than their check's
description:

- `logprob.value`, `logprob.mean` and `logprob.prompt` are about one token's logprobs, the mean over
  several, and a prompt's. `logprob.invalid` and `vector.invalid` are NaN or out of range.
- `logprob.direction` and `vector.direction` say that a part of the model acts as if it were scaled.
- `schedule.limit` is about the slots or the budget, and `schedule.volume` about batch times length.
  With `schedule.padding`, only the sequence that reaches furthest into its last block exceeds that.
- `draft.accepted` and `draft.rejected` show that a drafter proposed another token than the
  reference's. With `draft.missing` it drafted under half as much.
- `start`, `mode` and `crash` say that the engine did not start, is not the one asked for, or died.
  With `hang` it is silent, with `hang.stalled` it steps in vain, with `hang.dropped` it loses a
  request, and with `hang.overrun` it never ends one. The tokens that came before are still judged.
- `interface.import`, `interface.name`, `interface.override` and `interface.call` say that the
  plugin does not fit the installed vLLM.
- `promise.refused` and `promise.size` say that a model which the plugin lists is refused, or gets
  other sizes. With `size.silent` an engine gives less than was asked for, and does not say so.
- `shutdown.status`, `shutdown.hang` and `shutdown.survivor` say that the engine ended with an
  error, did not end, or left a process. `traceback.start`, `traceback.run` and
  `traceback.shutdown` say that the log of a healthy engine has one.
- `assertion` is a promise of the test's own. With `error`, the test, a check or the reference
  raised.
"""

from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._records.locations import Area

NOT_STARTED = ("start", "mode")
"""The kinds which say that the engine asked for never ran."""
CRASHES = (*NOT_STARTED, "crash", "hang")
DIRECTIONS = ("logprob.direction", "vector.direction")
"""The codes of the check that pools an engine's tests."""
_BY_AREA: dict[Area, tuple[str, ...]] = {
    "model arithmetic": DIRECTIONS,
    "start-up": (*NOT_STARTED, "promise.refused", "promise.size", "size.silent", "traceback.start"),
    "interface": ("interface.import", "interface.name", "interface.override", "interface.call"),
    "clean-up": ("shutdown.status", "shutdown.hang", "shutdown.survivor", "traceback.shutdown"),
    "cannot tell": (
        *("crash", "hang", "hang.dropped", "hang.stalled", "hang.overrun"),
        *("assertion", "error", "traceback.run"),
    ),
}
CODES_OF_NO_CHECK = {code: area for area, codes in _BY_AREA.items() for code in codes}
"""Each check declares its own."""
LEAK = "leak"
"""The kind that a verdict gives to whatever is found in the probe after a test."""
_OF_AN_OUTPUT = ("logprob", "token", "length", "finish", "distribution")


def family_of(kind: str) -> str:
    """One fault may show as any kind of its family, by what the requests ask for."""
    return "output" if kind in _OF_AN_OUTPUT else kind


class Finding(Record):
    """One thing that is wrong."""

    code: str
    """Stored files and known failures name it, so it never changes. Before a dot is its kind."""
    message: str
    request: int | None = None
    sample: int = 0
    position: int | None = None
    """The index of the generated token."""
    prompt_position: int | None = None
    """That of the prompt's token, for `logprob.prompt`."""
    words: str = ""
    """The engine's own: its exception, its refusal, or the name of its container or metric."""
    got: str | int | tuple[int, ...] | None = None
    expected: str | int | tuple[int, ...] | None = None
    """The two texts or prompts. For `metrics` and sizes, the number and the nearest right one."""
    error: float = 0.0
    """For a wrong logprob, the largest error in its output. For the volume, the most tokens by which
    a sequence of any step exceeds its share.
    """

    @property
    def kind(self) -> str:
        return self.code.partition(".")[0]


class Inspection(Record):
    """What the kit read in the plugin or in a start, with no request and no reference."""

    name: str
    count: int = 0
    """How many things could have been wrong. With none, the test is inconclusive."""
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    """What it had to leave out."""
