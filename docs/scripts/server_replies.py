"""In vLLM's server. Give the entry's id, and the URL of a server with the model that it names.

- `responses-doubles-bos` (0.18.0 to 0.32.0; `tiny-llama-r2`): The Responses API tokenises the chat
  template's text with special tokens, and chat does not.
- `stream-parsers-drop-text` (0.18.0, and fixed by 0.28.0; `layout-scripted-r1/model`): A parser
  takes one part from each step of a stream, and drops the rest. A busy server has such steps, and
  `--stream-interval 3` forces them. Also pass `--reasoning-parser deepseek_r1`,
  `--enable-auto-tool-choice` and `--tool-call-parser hermes`.
"""

import sys

import openai

entry, url = sys.argv[1:]
client = openai.OpenAI(base_url=url, api_key="none")
model, messages = client.models.list().data[0].id, [{"role": "user", "content": "Rain?"}]
if entry == "responses-doubles-bos":
    chat = client.chat.completions.create(model=model, messages=messages, max_tokens=1)
    response = client.responses.create(model=model, input=messages, max_output_tokens=1)
    assert response.usage.input_tokens == chat.usage.prompt_tokens, (response.usage, chat.usage)
else:
    tools = [{"type": "function", "function": {"name": "forecast"}}]
    stream = client.chat.completions.create(
        model=model, messages=messages, tools=tools, temperature=0, max_tokens=20, stream=True
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    assert text == "Let me look.", text
