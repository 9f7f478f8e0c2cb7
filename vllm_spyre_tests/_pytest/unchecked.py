"""What the command line asked to have checked, and was not. Such a run exits with 5."""

from collections.abc import Collection, Iterator

from vllm_spyre_tests._pytest.run import Run
from vllm_spyre_tests._report.tally import Tally

NO_TESTS = "Nothing was checked: no test is selected. `vllm-spyre-tests doctor` shows what can run."


def causes(run: Run, tally: Tally, checked_inputs: Collection[str]) -> Iterator[str]:
    """One line for each."""
    option = run.config.option
    if option.setuponly and (run.from_front or tally.rows or tally.left):
        flag = "--setup-plan" if option.setupplan else "--setup-only"
        yield f"Nothing was checked: {flag} runs no test."
        return
    if tally.rows and not tally.checked_something:
        yield f"Nothing was checked: {tally.why_nothing()}."
    elif run.settings.named:
        idle = {row.model for row in tally.rows} - {model for _, model in tally.checked}
        for model in sorted(idle):
            yield f"Not checked: --model {model}. None of its tests judged a token."
    yield from _idle_backends(run, tally)
    for path, flag in run.settings.named_inputs.items():
        if str(path) not in checked_inputs:
            yield (
                f"Not checked: {flag} {path}. Its tests were deselected, skipped or left, "
                "or no token came of them."
            )


def _idle_backends(run: Run, tally: Tally) -> Iterator[str]:
    if run.settings.base_url:
        return
    for backend in run.settings.named_backends:
        reasons = [target.skip_reason for target in run.targets if target.backend is backend]
        if all(reasons):
            reason = reasons[0] if reasons else "it has no model"
            yield f"Not checked: --backend {backend.name} cannot run: {reason}."
        elif tally.rows and backend.name not in {name for name, _ in tally.checked}:
            yield f"Not checked: --backend {backend.name}. None of its tests judged a token."
