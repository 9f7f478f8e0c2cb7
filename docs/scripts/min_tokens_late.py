"""`min-tokens-late`.

vllm-spyre 1.10.0, every mode but static. If another request leaves on the step when `min_tokens` is
reached, the stop tokens stay masked for one step more.
"""

from start import start

eager_to_stop = {"min_tokens": 3, "stop_token_ids": [100], "logit_bias": {100: 100}}
_, tokens = start("continuous")({"max_tokens": 3}, eager_to_stop)
assert len(tokens) == 4, tokens
