"""A finding is one thing that a check found wrong. Its code and fields are for programs, and its
message is for people.

A code never changes, and its kind is the part before the dot. These codes need more than their
check's description:

- `logprob.value`, `logprob.mean` and `logprob.prompt` are about one token's logprobs, the mean over
  several, and a prompt's. `logprob.invalid` and `vector.invalid` mean that a value is NaN or
  out of range.
- `logprob.direction` and `vector.direction` say that a part of the model acts as if it were scaled.
- `schedule.limit` is about `max_num_seqs` or the token budget, and `schedule.volume` about batch
  size times length. With `schedule.padding`, a batch is over the volume limit by its longest padded
  sequence, and not by its shortest.
- `draft.accepted` and `draft.rejected` show that a drafter proposed another token than the
  reference's. With `draft.missing` it drafted under half as many tokens as the reference's.
- `start`, `mode` and `crash` say that the engine did not start, is not the one asked for, or died.
  With `hang` it is silent, with `hang.stalled` its steps make no progress, with `hang.dropped` it
  loses a request, and with `hang.overrun` it runs one far past `max_tokens`. The tokens that came
  before are still judged.
- `interface.import`, `interface.name`, `interface.override` and `interface.call` say that the
  plugin does not fit the installed vLLM.
- `promise.refused` and `promise.size` say that a model which the plugin lists as supported is
  refused, or gets other sizes than the listed ones. With `promise.accepted` the plugin takes what
  lies past one of its own limits. With `size.silent` an engine lowers a size,
  such as `max_model_len`, and does not log it.
- `shutdown.status`, `shutdown.hang` and `shutdown.survivor` say that the engine ended with an
  error, did not end, or left a process. `traceback.start`, `traceback.run` and
  `traceback.shutdown` say that the log of a healthy engine has a traceback.
- `assertion` says that an `assert` of the test itself failed. With `error`, the test, a check or
  the reference (Hugging Face's model) raised.
"""

from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._records.locations import Area

NOT_STARTED = ("start", "mode")
"""The kinds which say that the engine asked for never ran."""
CRASHES = (*NOT_STARTED, "crash", "hang")
DIRECTIONS = ("logprob.direction", "vector.direction")
"""The codes of the check that combines the errors of all tests on one engine."""
_BY_AREA: dict[Area, tuple[str, ...]] = {
    "model arithmetic": DIRECTIONS,
    "start-up": (
        *NOT_STARTED,
        "promise.refused",
        "promise.accepted",
        "promise.size",
        "size.silent",
        "traceback.start",
    ),
    "interface": ("interface.import", "interface.name", "interface.override", "interface.call"),
    "clean-up": ("shutdown.status", "shutdown.hang", "shutdown.survivor", "traceback.shutdown"),
    "cannot tell": (
        *("crash", "hang", "hang.dropped", "hang.stalled", "hang.overrun"),
        *("assertion", "error", "traceback.run"),
    ),
}
CODES_OF_NO_CHECK = {code: area for area, codes in _BY_AREA.items() for code in codes}
"""For each code that no check declares, the part of the engine that it points at."""
LEAK = "leak"
"""A verdict gives this kind to whatever is found in the probe, the plain requests after a test."""
_OUTPUT_KINDS = ("logprob", "token", "length", "finish", "distribution")


def family_of(kind: str) -> str:
    """Return the family of a kind of finding. One fault may show as any kind in its family,
    depending on what the requests ask for.
    """
    return "output" if kind in _OUTPUT_KINDS else kind


class Finding(Record):
    """One thing that is wrong."""

    code: str
    """Stored files and known failures name the code, so it never changes. The part before a dot is
    the finding's kind.
    """
    message: str
    request: int | None = None
    sample: int = 0
    position: int | None = None
    """The index of the generated token."""
    prompt_position: int | None = None
    """The index of the prompt's token, for `logprob.prompt`."""
    words: str = ""
    """The engine's own words: its exception, its refusal, or the name of a metric or of a dict or
    list that grew.
    """
    got: str | int | tuple[int, ...] | None = None
    expected: str | int | tuple[int, ...] | None = None
    """`got` and `expected` hold the engine's text, prompt, metric or size, and the right one. If a
    range is right, `expected` is its nearer end.
    """
    error: float = 0.0
    """For a wrong logprob, this is the largest error in its output. For `schedule.volume`, it is
    the most tokens by which a sequence of any step exceeds the limit divided by the batch size.
    """

    @property
    def kind(self) -> str:
        return self.code.partition(".")[0]


class Inspection(Record):
    """What the kit read in the plugin or in an engine's start, with no request and no reference."""

    name: str
    count: int = 0
    """The number of things that could have been wrong. If it is 0, the test is inconclusive."""
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    """These say what the inspection had to leave out."""
