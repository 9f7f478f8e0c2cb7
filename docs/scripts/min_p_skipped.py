"""`min-p-skipped`.

vllm-spyre 1.10.0, every mode but static. After a greedy request joins, the others sample one token
without their `min_p`. With `min_p=1` only the likeliest token may be drawn.
"""

from start import start

ask = start("continuous")
sampled, greedy = ask({"temperature": 2.0, "seed": 1, "min_p": 1.0}, {})
assert sampled == greedy, (sampled, greedy)
