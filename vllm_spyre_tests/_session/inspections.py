"""An inspection checks the plugin's source or an engine's log, and sends no request.

A size is `max_model_len` (context), `max_num_seqs` (slots) or `max_num_batched_tokens` (chunk). A
promise is a model, with its sizes, that the plugin lists as supported.
"""

import functools
import re
from typing import Literal

from vllm_spyre_tests._backends.core import SIZE_ARGUMENTS
from vllm_spyre_tests._base.packages import package_folder
from vllm_spyre_tests._models import contents
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._plan.targets import Target
from vllm_spyre_tests._processes import measuring
from vllm_spyre_tests._processes.children import Child, ChildEnded
from vllm_spyre_tests._records.findings import Finding, Inspection
from vllm_spyre_tests._records.transcripts import EngineFacts
from vllm_spyre_tests._session.starting import Starter
from vllm_spyre_tests._vllm.tracebacks import crash_of

InspectionSubject = Literal[
    "imports", "names", "overrides", "calls", "promises", "sizes", "shutdown"
]
_INTERFACE_MAIN = "vllm_spyre_tests._interface:main"
_PROMISES_MAIN = "vllm_spyre_tests._vllm.promises_child:main"
_WORDS_FOR_A_SIZE = {
    "context": r"max.model.len|context|sequence length",
    "slots": r"max.num.seqs|batch.size",
    "chunk": r"max.num.batched.tokens|chunk",
}
_TELLS_OF_A_CHANGE = re.compile(
    r"\bWARNING\b|\b(cap(s|ped|ping)?|reduc|limit(ed|ing)|lower|overrid|overwr|ignor|clamp|truncat"
    r"|instead|adjust|auto-?fit|round(ed|ing)|chang(ed|ing))",
    re.IGNORECASE,
)
_MAX_LINE_LENGTH = 400
"""A longer line of the log is a dump of the configuration, in which nobody would notice a size."""


def inspect_plugin(starter: Starter, spec: Target, subject: InspectionSubject) -> Inspection:
    """Have a child process read the plugin. All subjects but "promises" share one process."""
    inspections = _inspections(
        starter, spec, _PROMISES_MAIN if subject == "promises" else _INTERFACE_MAIN
    )
    # A process that could not read the plugin gives one nameless inspection, for any subject.
    return next(
        (found for found in inspections if found.name == subject), inspections[0].but(name=subject)
    )


@functools.cache
def _inspections(starter: Starter, spec: Target, main: str) -> list[Inspection]:
    plugin = spec.backend.plugin
    if not (
        to_read := spec.backend.promises() if main == _PROMISES_MAIN else package_folder(plugin)
    ):
        return [Inspection(name="", notes=(f"the kit finds nothing of {plugin} to read",))]
    child = Child(starter.launcher(spec), main, {measuring.VARIABLE: ""}, grace=0, name=spec.id)
    try:
        child.send(to_read)
        return list(child.receive(spec.start_timeout))
    except (ChildEnded, TimeoutError) as error:
        event = f"the process that reads {plugin} {str(error) or 'did not finish'}"
        return [
            Inspection(name="", findings=(crash_of("start", event, child.log(whole=True)).finding,))
        ]
    finally:
        child.close()


def inspect_sizes(spec: EngineSpec, facts: EngineFacts, log: str) -> Inspection:
    """Check that the log tells of each size that the engine has made smaller than was asked for.

    Such a line names the size and the new value, and is a warning or has a word such as "capped".
    """
    # A bare start is given no sizes, so it should get the model's own context length.
    offered = {"context": contents.longest_input(spec.folder)} if spec.setup.bare else {}
    asked = offered | {
        name: spec.engine_args[SIZE_ARGUMENTS[name]]
        for name in _WORDS_FOR_A_SIZE
        if isinstance(spec.engine_args.get(SIZE_ARGUMENTS[name]), int)
    }
    ran = {"context": facts.context, "slots": facts.slots, "chunk": facts.step_budget}
    lines = [
        line
        for line in log.splitlines()
        if len(line) < _MAX_LINE_LENGTH and _TELLS_OF_A_CHANGE.search(line)
    ]
    findings = []
    for name, size in asked.items():
        name_and_value = re.compile(
            rf"(?=.*({_WORDS_FOR_A_SIZE[name]}))(?=.*(?<![\w.:]){ran[name]}\b)", re.IGNORECASE
        )
        if (
            size
            and ran[name] < size
            and not any(name_and_value.match(line.replace(",", "")) for line in lines)
        ):
            argument = SIZE_ARGUMENTS[name]
            who = "was asked for" if argument in spec.engine_args else "is the model's"
            text = f"{argument} is {ran[name]}, where {size} {who}, and the log does not say so"
            fields = {"words": argument, "got": ran[name], "expected": size}
            findings.append(Finding(code="size.silent", message=text, **fields))
    if findings and "INFO" not in log:
        return Inspection(name="sizes", notes=("the engine's log is turned down below INFO",))
    count = sum(map(bool, asked.values()))
    return Inspection(name="sizes", count=count, findings=tuple(findings))
