"""Ends an engine as its users do, and reads what it leaves: a status, processes and a log."""

import signal

from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.findings import Finding, Inspection
from vllm_spyre_tests._session.engines import Engines
from vllm_spyre_tests._vllm.logs import tracebacks

_OF_SIGTERM = (-signal.SIGTERM, 128 + signal.SIGTERM)


def inspect_the_end(engines: Engines, spec: EngineSpec) -> list[Inspection]:
    """Of the log, it reads the start, the last scenario and the end: earlier tests ask for errors."""
    started = engines.start(spec)
    if not (child := started.child):
        return [Inspection(name="shutdown", notes=("the kit does not stop a running server",))]
    began = child.log_size()
    parts = {
        "start": started.start_log,
        "run": child.log(started.scenario_offset, whole=True),
    }
    survivors = child.shut_down(by_signal=spec.server, timeout=spec.step_timeout)
    parts["shutdown"] = child.log(began, whole=True)
    findings = [
        Finding(code="shutdown.survivor", message=f"its process {name} outlived it", words=name)
        for name in survivors
    ]
    if not (ending := child.ending()):
        text = f"the engine did not shut down in {spec.step_timeout:g} s"
        findings.append(Finding(code="shutdown.hang", message=text))
    elif child.status not in (0, *(_OF_SIGTERM if spec.server else ())):
        words = next(iter(tracebacks(parts.pop("shutdown"))), "")
        text = f"as it shut down, the engine {ending}" + (f": {words}" if words else "")
        findings.append(Finding(code="shutdown.status", message=text, words=words))
    engines.stop()
    logged = [
        Finding(
            code=f"traceback.{name}",
            message=f"a healthy {name} logged a traceback: {words}",
            words=words,
        )
        for name, log in parts.items()
        for words in tracebacks(log)
    ]
    return [
        Inspection(name="shutdown", count=1, findings=tuple(findings)),
        Inspection(name="log", count=len(parts), findings=tuple(logged)),
    ]
