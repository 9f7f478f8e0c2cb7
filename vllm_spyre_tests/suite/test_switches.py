"""The answers stay right under each switch alone. A switch is one of the plugin's variables or
settings, or one of vLLM's flags. `test_combinations` turns them in pairs.
"""

import pytest

from vllm_spyre_tests.suite._mixed import mixed_workload


@pytest.mark.slow
@pytest.mark.switches
@pytest.mark.vllm_engine(switches="alone")
def test_one_switch(engine, prompts):
    engine.verify(engine.avoiding_known_failures(mixed_workload(engine, prompts)))
