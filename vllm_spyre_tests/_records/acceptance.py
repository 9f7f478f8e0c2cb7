"""Advice with the line of configuration by which a user accepts what would otherwise fail a run.

`hardware` names the configuration's section for the device, such as `cpu` or `spyre`.
"""

import json
import math
from collections.abc import Iterable

_MARGIN = 1.25
"""The advised cap is this multiple of the measured noise, which varies from engine to engine."""


def advice_to_accept_noise(hardware: str, model: str, ratio: float) -> str:
    """`ratio` is the engine's rounding error over that of its number format alone."""
    line = f"hardware.{hardware}.override.{_quoted(model)}.tolerance.noise = {math.ceil(_MARGIN * ratio)}"
    return _advice("If this device is really that noisy for this model", line)


def advice_to_accept_refusal(hardware: str, subject: str) -> str:
    line = f"hardware.{hardware}.may_refuse = {_quoted([subject])}"
    return _advice(f"The backend does not list a refusal of {subject}. If it is meant", line)


def advice_to_accept_unreadable(hardware: str, names: Iterable[str]) -> str:
    """Advise how to accept that the kit cannot read parts of an engine, such as its scheduler."""
    line = f"hardware.{hardware}.unreadable = {_quoted(sorted(names))}"
    return _advice("To run without those checks", line)


def advice_to_retire_failures(ids: Iterable[str]) -> str:
    """Advise how to turn off these known failures, whose tests now pass."""
    return _advice("If you have fixed that", f"retired_failures = {_quoted([*dict.fromkeys(ids)])}")


def advice_to_carry_failure(name: str) -> str:
    """Advise how to apply a known failure of another version to the installed version."""
    return _advice("If it was never fixed", f"carried_failures = {_quoted([name])}")


def _advice(condition: str, line: str) -> str:
    return f"{condition}, add this line at the top of vllm-spyre-tests.toml:\n  {line}"


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
