"""`bad-words-leak`.

Both releases, every mode but static. Bad words stay in the prefill batch, and apply to the first
token of later requests.
"""

from start import start

ask = start("chunked")
before = ask({})
ask({"bad_words": ["three"]})
assert ask({}) == before
