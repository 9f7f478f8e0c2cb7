"""A finding as a script that needs only vLLM. Every value goes in as a Python literal."""

import pprint
from pathlib import Path
from typing import Any

from vllm_spyre_tests._features.lora import folder_of
from vllm_spyre_tests._judge.evidence import prompt_as_answer
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._processes.containment import CONTAINED
from vllm_spyre_tests._records.verdicts import Judgement
from vllm_spyre_tests._vllm.arguments import engine_arguments
from vllm_spyre_tests._vllm.payloads import call_for


def plain_script(spec: EngineSpec, failure: Judgement, judge: Judge) -> str | None:
    """None if a request is sent as other ids than the model must see, which the script cannot do."""
    if any(call_for(r, "", None).prompt != list(r.prompt) for r in failure.transcript.requests):
        return None
    model, folder = spec.model, spec.folder
    arguments = engine_arguments(spec)
    if folder.parent.name == "snapshots":
        arguments |= {"model": model.id, "revision": model.revision}
    environment = {
        name: value for name, value in CONTAINED.items() if not name.startswith(("HF_", "RAY_"))
    }
    environment |= {**spec.environment, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    values = {
        "FINDING": failure.findings[0].message,
        "ENVIRONMENT": environment,
        "ENGINE": arguments,
        "REQUESTS": [
            request.model_dump(include={"phase", "arrives_at", "aborted_at", "cache_salt"})
            | {"prompt": list(request.prompt), "params": request.sampling_params()}
            | {"adapter": request.adapter and str(folder_of(request.adapter, folder))}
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
    limit = judge.limits.on_a_logprob
    for output in failure.transcript.outputs:
        if (output.request, output.sample) == (first.request, first.sample):
            wrong: dict[str, Any] = {"request": output.request, "sample": output.sample}
            request = failure.transcript.requests[output.request]
            if first.position is None and first.kind == "logprob" and output.prompt_logprobs:
                start, read = prompt_as_answer(request, output)
                steps = zip(read.tokens, judge.expected(start, read).tokens, strict=True)
                own = [right.logprobs[token] for token, right in steps]
                return wrong | {"prompt_logprobs": own, "limit": limit}
            if first.position is None:
                return wrong | {
                    "bad_output": [list(output.tokens), output.text, output.finish_reason]
                }
            expected = judge.expected(request, output).tokens[first.position]
            return wrong | {
                "after": list(output.tokens[: first.position]),
                "bad_token": output.tokens[first.position] if first.kind == "token" else None,
                "reference_logprobs": expected.logprobs if first.kind == "logprob" else {},
                "limit": limit,
            }
    return None
