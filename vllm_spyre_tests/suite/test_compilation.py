"""An engine with none of the kit's speed-ups compiles nothing once it has started. Its answers are
right when its compile caches were empty, and when it starts again from what they then hold.
"""

import pytest

from vllm_spyre_tests.suite._mixed import mixed_workload


@pytest.mark.compilation
@pytest.mark.vllm_engine(no_speedups=True)
def test_cold_and_warm_compile_cache(engine, prompts):
    """Both runs are judged when the test ends, so a fault in the first does not hide the second."""
    requests = engine.avoiding_known_failures(mixed_workload(engine, prompts))
    engine.run(requests)
    engine.restart()
    engine.run(requests)
