"""How far one embedding or score is from another."""

import math
from collections.abc import Sequence


def differences(got: Sequence[float], right: Sequence[float]) -> dict[str, float]:
    """Direction is the gap between the unit vectors, and the norm's error is relative."""
    if len(got) != len(right):
        return {"size": math.inf}
    if len(right) == 1:
        return {"score": abs(got[0] - right[0])}
    norm, right_norm = math.hypot(*got) or 1e-30, math.hypot(*right) or 1e-30
    return {
        "direction": math.dist([x / norm for x in got], [x / right_norm for x in right]),
        "norm": abs(norm / right_norm - 1),
    }


def distance(got: Sequence[float], right: Sequence[float]) -> float:
    return max(math.inf if math.isnan(d) else d for d in differences(got, right).values())
