"""What a check can find wrong. Programs go by the code and the fields, and people by the message."""

from vllm_spyre_tests._base.record import Record

NOT_STARTED = ("start", "mode")
"""The kinds which say that the engine asked for never ran."""
CRASHES = (*NOT_STARTED, "crash", "hang")
CODES_OF_NO_CHECK = (
    *(*CRASHES, "hang.dropped", "hang.stalled", "hang.overrun", "assertion", "error"),
    *("interface.import", "interface.name", "interface.override", "interface.call"),
    *("promise.refused", "promise.size", "size.silent"),
    *("shutdown.status", "shutdown.hang", "shutdown.survivor", "traceback"),
)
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
