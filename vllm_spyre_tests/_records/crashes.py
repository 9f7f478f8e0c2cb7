"""Why an engine did not start, died or hung, and where in the code that happened."""

from collections.abc import Iterator
from typing import Literal

from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._records.findings import Finding


class Frame(Record):
    """One call in a stack."""

    file: str
    """The path starts at the package's folder, as in `vllm/v1/engine/core.py`."""
    line: int
    function: str
    code: str = ""
    in_plugin: bool = False

    @property
    def module(self) -> str:
        return self.file.removesuffix(".py").replace("/", ".")

    def __str__(self) -> str:
        return f"{self.file}:{self.line}, in {self.function}" + (self.code and f": {self.code}")


class Crash(Record):
    """Why the engine did not get through a scenario: it did not start as asked, died or hung."""

    kind: Literal["start", "mode", "crash", "hang"]
    cause: str
    words: str | None = None
    """The engine's own text within `cause`. It is None in files older than format 3."""
    module: str = ""
    """The module that raised, in files of format 3. Later ones have `stack`."""
    stack: tuple[Frame, ...] = ()
    """The calls that led to the first exception, or in which the engine was stuck, outermost first.
    For an engine that kept stepping, they lead to the plugin's last line in an idle step.
    """
    way: Literal["dropped", "stalled", "overrun"] | None = None
    """How the engine hung, if not silently: it lost a request, kept stepping with no progress, or
    ran far past `max_tokens`.
    """
    exit_code: int | None = None
    """The exit code, if the process ended by itself."""

    @property
    def modules(self) -> list[str]:
        """These are the modules of the stack, innermost first."""
        return [frame.module for frame in reversed(self.stack)] or [*filter(None, [self.module])]

    @property
    def finding(self) -> Finding:
        code = f"{self.kind}.{self.way}" if self.way else self.kind
        words = self.cause if self.words is None else self.words
        first, *rest = self.cause.split("\n")
        return Finding(code=code, message="\n".join([first, *self._places(), *rest]), words=words)

    def _places(self) -> Iterator[str]:
        """Show the innermost call, and the innermost one of the plugin, or else of vLLM."""
        if not self.stack:
            return
        innermost, *outer = reversed(self.stack)
        yield f"  {'an idle step passes' if self.way else 'at'} {innermost}"
        ours = [frame for frame in (innermost, *outer) if frame.in_plugin]
        ours = ours or [frame for frame in (innermost, *outer) if frame.file.startswith("vllm/")]
        if ours and ours[0] is not innermost:
            yield f"  called from {ours[0]}"
