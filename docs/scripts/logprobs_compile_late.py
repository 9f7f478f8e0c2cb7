"""`logprobs-compile-late`.

vllm-spyre 1.10.0 and sendnn-inference 2.6.3. vLLM compiles its count of ranks with inductor, and the
plugin's warm-up does not reach every form of it. With an empty compile cache, the first batch that
asks for logprobs then waits for a C++ compiler.
"""

import os
import tempfile
import time

os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()

from start import start

ask = start("chunked")

from torch._dynamo.utils import counters

before, began = counters["stats"]["unique_graphs"], time.monotonic()
ask({"logprobs": 5}, {"logprobs": 5})
late = counters["stats"]["unique_graphs"] - before
assert not late, (
    f"{late} graph(s) were compiled while a request waited {time.monotonic() - began:.0f} s"
)
