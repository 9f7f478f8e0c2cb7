"""`bad-words-rows`.

Both releases, every mode. Bad words are stored by slot and applied by row. Once an earlier slot is
empty, they reach another request, or the engine dies with an `IndexError`.
"""

from start import start

start("chunked")(
    *({"max_tokens": n, "bad_words": ["three"], "ignore_eos": True} for n in (8, 16, 16, 12))
)
