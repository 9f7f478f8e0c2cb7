"""The named checks, one in each file. Each gives a `Result`, or None where it does not apply."""

from collections.abc import Callable

from vllm_spyre_tests._judge.checks import (
    accounting,
    arithmetic,
    blocks,
    compilation,
    disconnect,
    draws,
    ending,
    grammar,
    growth,
    ignored,
    isolation,
    labels,
    noise,
    pick,
    prompt_logprobs,
    schedule,
    seeds,
    shape,
    slope,
    text,
    top,
    vector,
)
from vllm_spyre_tests._judge.evidence import Evidence, Result

CHECKS: dict[str, Callable[[Evidence], Result | None]] = {
    module.__name__.rpartition(".")[2]: module.check
    for module in (
        shape,
        arithmetic,
        top,
        prompt_logprobs,
        slope,
        noise,
        vector,
        pick,
        draws,
        seeds,
        ending,
        text,
        grammar,
        labels,
        disconnect,
        compilation,
        schedule,
        blocks,
        growth,
        accounting,
        isolation,
        ignored,
    )
}
