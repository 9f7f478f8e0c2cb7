"""A finding as a script that needs only vLLM. Every value goes in as a Python literal."""

import pprint
from pathlib import Path
from typing import Any

from vllm_spyre_tests._data.verdicts import Judgement
from vllm_spyre_tests._engines.environment import CONTAINED
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._runs.host import EngineHost
from vllm_spyre_tests._runs.targets import Target


def plain_script(host: EngineHost, target: Target, failure: Judgement, judge: Judge) -> str:
    model, arguments = target.model, target.engine_args
    is_here = host.folder(target).parent.name != "snapshots"
    arguments["model"] = str(host.folder(target)) if is_here else model.id
    arguments |= {
        key: getattr(model, key) for key in ("revision", "trust_remote_code") if getattr(model, key)
    }
    if target.setup.tensor_parallel > 1:
        arguments["tensor_parallel_size"] = target.setup.tensor_parallel
    environment = {
        name: value for name, value in CONTAINED.items() if not name.startswith(("HF_", "RAY_"))
    }
    environment |= {**target.environment, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    values = {
        "FINDING": failure.findings[0].message,
        "ENVIRONMENT": environment,
        "ENGINE": arguments,
        "REQUESTS": [
            request.model_dump(include={"phase", "arrives_at", "aborted_at", "cache_salt"})
            | {"prompt": list(request.prompt), "params": request.sampling_params()}
            for request in failure.transcript.requests
        ],
        "WRONG": _wrong(failure, judge),
    }
    literals = [
        f"{name} = {pprint.pformat(value, width=100, compact=True)}"
        for name, value in values.items()
    ]
    head, _, body = (
        Path(__file__).with_name("script.py.txt").read_text("utf-8").partition("# VALUES\n")
    )
    return head + "\n".join(literals) + "\n" + body


def _wrong(failure: Judgement, judge: Judge) -> dict[str, Any] | None:
    """What the script looks for: Hugging Face's values at the first wrong token, or a wrong output."""
    first = failure.findings[0]
    for output in failure.transcript.outputs:
        if (output.request, output.sample) == (first.request, first.sample):
            wrong: dict[str, Any] = {"request": output.request, "sample": output.sample}
            if first.position is None:
                return wrong | {
                    "bad_output": [list(output.tokens), output.text, output.finish_reason]
                }
            request = failure.transcript.requests[output.request]
            expected = judge.expected(request, output).tokens[first.position]
            return wrong | {
                "after": list(output.tokens[: first.position]),
                "bad_token": output.tokens[first.position] if first.kind == "token" else None,
                "reference_logprobs": expected.logprobs if first.kind == "logprob" else {},
                "limit": judge.limits.logprob or 4 * (judge.limits.probability or 0),
            }
    return None
