"""Reasoning and tool calls: the server's parsers, and `thinking_token_budget`.

`vllm_engine(reasoning=True)` starts an engine for which reasoning stands between `<think>` and
`</think>`. A server also parses calls between `<tool_call>` and `</tool_call>`. It needs a model
that has these tags as tokens, such as the layout `scripted`.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from vllm_spyre_tests._base.packages import package_folder
from vllm_spyre_tests._features.base import Feature
from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Answer, Evidence, Result
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import ToolCall
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._vllm.hooks import HttpCall

_TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


@check(codes=["parse"], area="detokeniser")
def parse(evidence: Evidence) -> Result | None:
    """The reasoning, the text and the tool calls are those that the answer's tokens spell out."""
    result = Result()
    for answer in (answer for answer in evidence.answers if answer.request.tools):
        output = answer.output
        if not (right := _parts_of(answer)):
            return Result(reason="the answer has a tool call that is unfinished, or is no JSON")
        result.tokens += len(output.tokens)
        got: dict[str, Any] = {
            "reasoning": (output.reasoning or "").strip(),
            "text": output.text.strip(),
            "tool calls": [_decoded(call) for call in output.tool_calls],
        }
        if output.says_tool_calls is not None:
            right["finish reason `tool_calls`"] = bool(right["tool calls"])
            got["finish reason `tool_calls`"] = output.says_tool_calls
        for part in (part for part in right if got[part] != right[part]):
            text = f"the server gives {got[part]!r} for the {part}, and its ids say {right[part]!r}"
            result.fail(output, "parse", text, words=part, got=str(got[part]))
    return result if result.tokens else None


def _parts_of(answer: Answer) -> dict[str, Any] | None:
    """Split Hugging Face's text for the answer's ids, or return None if no parse is surely right."""
    if not answer.expected:
        return None
    whole = "".join(token.piece for token in answer.expected.tokens)
    reasoning, _, rest = whole.removeprefix("<think>").partition("</think>")
    try:
        calls = [json.loads(body) for body in _TOOL_CALL.findall(rest)]
    except ValueError:
        return None
    if "<tool_call>" in (text := _TOOL_CALL.sub("", rest)):
        return None
    return {"reasoning": reasoning.strip(), "text": text.strip(), "tool calls": calls}


def _decoded(call: ToolCall) -> dict[str, Any]:
    try:
        return {"name": call.name, "arguments": json.loads(call.arguments)}
    except ValueError:
        return {"name": call.name, "arguments": call.arguments}


class Reasoning(Feature):
    """`_judge/sampler.py` models the budget, since it decides which token is picked."""

    checks = (parse,)
    markers: Mapping[str, str] = {"reasoning": "reasoning, tool calls and the Responses API"}

    def engine_arguments(self, spec: EngineSpec) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        if not spec.options.reasoning:
            return arguments
        if (vllm := package_folder("vllm")) and (vllm / "config" / "reasoning.py").exists():
            tags = {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}
            arguments["reasoning_config"] = tags
        if spec.server:
            arguments |= {"reasoning_parser": "deepseek_r1", "tool_call_parser": "hermes"}
            arguments["enable_auto_tool_choice"] = True
        return arguments

    def http(self, request: Request, call: HttpCall) -> None:
        if request.tools:
            call.params["tools"] = [{"type": "function", "function": t} for t in request.tools]
            call.params["tool_choice"] = "auto"

    def why_invalid(self, request: Request, spec: EngineSpec, reference: Reference) -> str | None:
        if (request.tools or request.thinking_tags) and not spec.options.reasoning:
            return "tools and a thinking budget need `reasoning` among the engine's options"
        if (request.tools or request.responses_api) and not spec.server:
            return "tools and the Responses API need a server"
        return None

    def fits_in_a_script(self, spec: EngineSpec, requests: Sequence[Request]) -> bool:
        return not spec.options.reasoning
