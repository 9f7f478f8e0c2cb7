"""The hooks by which a feature adds to a verdict. `_features/base.py` has the overview.

A transcript is some requests with all that came back, and a finding is one thing that is wrong.
"""

from collections.abc import Collection, Sequence

from vllm_spyre_tests._judge.evidence import CheckFunction
from vllm_spyre_tests._records.findings import Finding
from vllm_spyre_tests._records.support import MatrixRow
from vllm_spyre_tests._records.transcripts import Output, Transcript
from vllm_spyre_tests._records.verdicts import Diagnosis


class JudgeHooks:
    """The hooks that the judge calls. They see only stored data, so the command `judge` can run
    them too.
    """

    checks: Sequence[CheckFunction] = ()
    """The feature's own checks, each declared with `@check`. They see every transcript."""
    rows: Sequence[MatrixRow] = ()
    """The feature's rows in the report's table of features. A row with only a name needs none."""

    def took_effect(self, transcript: Transcript, output: Output) -> Collection[str]:
        """Name the rows whose feature the engine is seen to have used for this output."""
        return ()

    def diagnose(self, transcript: Transcript, first: Finding) -> Diagnosis | None:
        """Return a diagnosis if the transcript's first finding points at this feature."""
        return None
