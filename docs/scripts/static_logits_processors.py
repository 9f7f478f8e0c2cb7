"""`static-logits-processors`.

vllm-spyre 1.10.0, static. When a request leaves, those after it in the batch lose their
`logit_bias`, `min_p` and `min_tokens`.
"""

from start import start

_, tokens = start("static")({"max_tokens": 2}, {"logit_bias": {100: 100}})
assert tokens == [100] * 6, tokens
