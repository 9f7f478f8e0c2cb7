"""`abort-keeps-reservation`.

sendnn-inference 2.6.3. The blocks that were reserved for an aborted request's answer are never
given back. After enough aborts the engine is idle and takes no request, so clients that hang up can
stop a server. Random workloads abort only requests that have all their blocks.
"""

from start import start
from vllm import SamplingParams

engine = start("chunked").llm.llm_engine
for number in range(10):
    engine.add_request(str(number), "One, two,", SamplingParams(max_tokens=190, ignore_eos=True))
    assert any(engine.step() for _ in range(100)), f"request {number} never starts"
    engine.abort_request([str(number)])
