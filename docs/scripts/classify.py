"""`classify-has-a-row-too-many` (Both): The pooling runner keeps a batch dimension on each result.

The argument is the folder of a cross-encoder, such as `tiny-narrow-scoring-r1` in the kit's cache.
"""

import sys

from start import start

print(start("static", sys.argv[1]).llm.classify(["Apples"]))
