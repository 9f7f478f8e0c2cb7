"""To test shutdown, the kit ends an engine as its users do, and then checks its exit code, its log
and whether it left a process behind.
"""

import signal

from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.findings import Finding, Inspection
from vllm_spyre_tests._session.engines import Engines
from vllm_spyre_tests._vllm.tracebacks import tracebacks

_SIGTERM_STATUSES = (-signal.SIGTERM, 128 + signal.SIGTERM)


def inspect_shutdown(engines: Engines, spec: EngineSpec) -> list[Inspection]:
    """Shut the engine down, and report a hang, a bad exit status, survivors and tracebacks.

    Only the log of the start, the latest requests and the shutdown is read, because earlier tests
    provoke errors on purpose.
    """
    started = engines.start(spec)
    if not (child := started.child):
        return [Inspection(name="shutdown", notes=("the kit does not stop a running server",))]
    shutdown_offset = child.log_size()
    parts = {
        "start": started.start_log,
        "run": child.log(started.scenario_offset, whole=True),
    }
    survivors = child.shut_down(by_signal=spec.server, timeout=spec.step_timeout)
    parts["shutdown"] = child.log(shutdown_offset, whole=True)
    findings = [
        Finding(code="shutdown.survivor", message=f"its process {name} outlived it", words=name)
        for name in survivors
    ]
    if not (ending := child.ending()):
        text = f"the engine did not shut down in {spec.step_timeout:g} s"
        findings.append(Finding(code="shutdown.hang", message=text))
    elif child.status not in (0, *(_SIGTERM_STATUSES if spec.server else ())):
        # The log is popped, so that its traceback is not reported a second time below.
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
