"""`allowed-token-ids`.

vllm-spyre 1.10.0 and sendnn-inference 2.6.3, every mode. The mask is inverted: it bans the allowed
ids.
"""

from start import start

(tokens,) = start("chunked")({"allowed_token_ids": [100, 200]})
assert set(tokens) <= {100, 200}, tokens
