"""Plain data: requests, what came of them, and verdicts. Nothing here runs anything."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "expected": ["CERTAIN", "Expected", "ExpectedToken", "Query", "Rounding", "distance"],
        "findings": ["Finding", "Inspection"],
        "known_failures": ["Where"],
        "locations": ["Comparison", "Location", "Stage"],
        "measurements": ["Measurement", "ReleaseLimits", "Sample"],
        "recordings": ["Claims", "Recording"],
        "scenarios": ["Scenario"],
        "crashes": ["Crash"],
        "transcripts": ["Bounds", "CallOutcome", "Counts", "Round"],
        "verdicts": ["Judgement", "Limits", "Trace", "Verdict"],
    },
)
