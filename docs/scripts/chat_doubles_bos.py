"""`chat-doubles-bos`.

In vLLM 0.18.0 and 0.28.0, and fixed by 0.32.0. For a model that takes images, `LLM.chat` tokenises
the chat template's text with special tokens, so the prompt starts with two BOS. The server does
not. The kit turns special tokens off for its offline requests with images, so those are still
judged. The argument is the folder `tiny-mistral3-r1`.
"""

import sys

if __name__ == "__main__":
    from start import start

    llm = start("chunked", sys.argv[1]).llm
    (result,) = llm.chat([{"role": "user", "content": "Hi"}])
    llm.llm_engine.engine_core.shutdown()
    assert result.prompt_token_ids[0] != result.prompt_token_ids[1], result.prompt_token_ids
