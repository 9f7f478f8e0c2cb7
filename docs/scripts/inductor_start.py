"""`inductor-start`.

vllm-spyre 1.10.0 with the `inductor` backend, every mode but static. The engine does not start:
`Unexpected optimization option sendnn.dynamic`. A run of those modes alone checks nothing, and
exits with 5.
"""

import os

from start import start

os.environ["VLLM_SPYRE_DYNAMO_BACKEND"] = "inductor"
start("continuous")
