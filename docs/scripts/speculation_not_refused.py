"""`speculation-not-refused`.

Both releases. The plugin has no speculative decoding, and does not refuse it: the engine starts,
and dies with `Method 'take_draft_token_ids' is not implemented`.
"""

from start import start

ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
start("prefix", speculative_config=ngram)({})
