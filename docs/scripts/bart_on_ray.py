"""Why BART has not run on Ray. vLLM 0.9.2 still has BART, and on CPU it replaces that executor.

Only the configuration is made, so no Ray starts.
"""

import os

os.environ |= {"VLLM_USE_V1": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
from vllm import EngineArgs

asked = EngineArgs("facebook/bart-base", tensor_parallel_size=2, distributed_executor_backend="ray")
executor = asked.create_engine_config().parallel_config.distributed_executor_backend
assert executor == "ray", executor
