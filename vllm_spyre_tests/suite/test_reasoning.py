"""Reasoning ends with its budget, and a server takes reasoning and tool calls out of the text.

The server's tests load the layout `scripted`, a model that always reasons, says a few words and
calls a tool. Its tokens are judged as usual, and the check `parse` holds the parts to them.
"""

import pytest

from vllm_spyre_tests import Request
from vllm_spyre_tests.suite._inputs import SHORT

pytestmark = pytest.mark.reasoning
_FORECAST = {
    "name": "forecast",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
_WHOLE_SCRIPT, _INTO_THE_REASONING, _INTO_THE_TEXT = 20, 1, 4
"""With these values of `max_tokens`, the scripted answer ends at different places."""


def tags(prompts):
    return tuple(prompts.encode(tag, special=False) for tag in ("<think>", "</think>"))


@pytest.mark.vllm_engine(reasoning=True)
def test_thinking_token_budget(engine, prompts):
    """Each prompt ends two tokens into its reasoning. The rows come and go around those budgets."""
    engine.need_field("SamplingParams.thinking_token_budget")
    start, end = tags(prompts)
    prompt = prompts.of_length(SHORT) + start + prompts.of_length(3)[1:]
    rows = [(None, 2, 0), (0, 3, 0), (5, 6, 0), (None, 3, 1), (3, 3, 5)]
    engine.need_room(len(prompt), len(end) + 6)
    engine.verify(
        Request(
            prompt,
            thinking_token_budget=budget,
            thinking_tags=(start, end),
            max_tokens=more + len(end) * (budget is not None),
            arrives_at=step,
        )
        for budget, more, step in rows
    )


@pytest.mark.server
@pytest.mark.vllm_layouts
@pytest.mark.vllm_engine(layout="scripted", reasoning=True)
class TestScripted:
    """These tests share one server."""

    @pytest.fixture
    def asking(self, engine, prompts):
        messages = [{"role": "user", "content": "Rain?"}]
        prompt = prompts.chat(messages, tools=[{"function": _FORECAST}])
        return Request(prompt, messages=messages, tools=[_FORECAST], ignore_eos=False)

    @pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
    @pytest.mark.parametrize("api", ["chat", "responses"])
    def test_reasoning_and_a_tool_call(self, engine, asking, api, stream):
        if api == "responses":
            engine.need_field("ResponsesRequest.enable_response_messages")
            asking = asking.but(responses_api=True, logprobs=None)
        lengths = (_WHOLE_SCRIPT, _INTO_THE_REASONING, _INTO_THE_TEXT)
        transcript = engine.verify(asking.but(max_tokens=n, stream=stream) for n in lengths)
        assert transcript[0].tool_calls, "the model should have followed its script"

    def test_thinking_token_budget_in_a_chat(self, engine, prompts, asking):
        engine.need_field("ChatCompletionRequest.thinking_token_budget")
        budget = {"thinking_token_budget": 1, "thinking_tags": tags(prompts)}
        engine.verify([asking.but(max_tokens=_WHOLE_SCRIPT, **budget)])
