"""A KV cache that has been through a connector gives the same answers."""

import pytest

from vllm_spyre_tests import Capability, Request, requires
from vllm_spyre_tests.suite._inputs import SHORT

pytestmark = [pytest.mark.kv_transfer, pytest.mark.vllm_engine(shapes={"chunk": 256}, name="wide")]
"""With this `max_num_batched_tokens` (the chunk), most prompts fit one step, so that a fault in
chunked prefill hides none in the transfer.
"""


def prefilled_elsewhere(prompts, length, **fields):
    """Make a request whose whole prompt another engine prefills."""
    return Request(prompts.of_length(length), prefilled=length, **fields)


def prove_loads(engine, transcript, *indices):
    """End the test as inconclusive unless each of these requests loaded from the connector."""
    loaded = all((transcript.loaded or {}).get(index) for index in indices)
    engine.inconclusive("the request that the test is about loaded nothing", unless=loaded)


@pytest.fixture
def block(engine):
    """Return the KV cache's block size, and skip unless the tests' prompts fit."""
    engine.need_room(3 * engine.shapes.block + 5, max_tokens=8)
    return engine.shapes.block


@pytest.mark.vllm_engine(kv_transfer="decode")
class TestPrefillElsewhere:
    """One engine prefills, and another decodes."""

    def test_transfer_at_block_edges(self, engine, prompts, block):
        lengths = [
            3,
            block,
            block + 1,
            block + 2,
            2 * block - 1,
            2 * block,
            2 * block + 1,
            3 * block + 5,
        ]
        # Each phase starts when the one before has ended, so each prompt runs alone.
        engine.verify(
            prefilled_elsewhere(prompts, n, phase=phase) for phase, n in enumerate(lengths)
        )

    def test_transfer_into_a_running_batch(self, engine, prompts, block):
        local = Request(prompts.of_length(SHORT), max_tokens=16)
        joining = [
            prefilled_elsewhere(prompts, block + 3 + n, arrives_at=2 + 2 * n, phase=n // 2)
            for n in range(4)
        ]
        prove_loads(engine, engine.verify([local, *joining]), 1, 2, 3, 4)

    def test_transfer_of_a_prompt_in_chunks(self, engine, prompts, block):
        engine.need_room(length := engine.shapes.chunk + block + 5, 8)
        prove_loads(engine, engine.verify([prefilled_elsewhere(prompts, length)]), 0)

    def test_transfer_of_part_of_a_prompt(self, engine, prompts, block):
        """The prefilling engine has seen only the start of the prompt."""
        request = prefilled_elsewhere(prompts, 2 * block + 9).but(prefilled=2 * block + 3)
        prove_loads(engine, engine.verify([request]), 0)

    @requires(Capability.PREFIX_CACHING)
    def test_transfer_after_a_local_hit(self, engine, prompts, block):
        """The first block is in the local cache, and the others come from the connector."""
        request = prefilled_elsewhere(prompts, 3 * block + 5, phase=1)
        transcript = engine.verify([Request(request.prompt[: block + 3], max_tokens=1), request])
        prove_loads(engine, transcript, 1)

    def test_abort_between_prefill_and_decode(self, engine, prompts, block):
        """One request is aborted before its load, and one just after. Each is then sent again."""
        aborted = [
            prefilled_elsewhere(prompts, 2 * block + 3, aborted_at=step, phase=step)
            for step in (0, 1)
        ]
        again = [request.but(aborted_at=None, phase=2 + request.phase) for request in aborted]
        prove_loads(engine, engine.verify([*aborted, *again]), 1, 2)

    def test_a_load_that_fails(self, engine, prompts, block):
        """The prompt whose load fails is computed again, and its neighbour does not notice.

        `damaged` cuts short the KV files that the prefilling engine wrote.
        """
        neighbour = Request(prompts.of_length(SHORT), max_tokens=16)
        engine.verify(
            [neighbour, prefilled_elsewhere(prompts, 2 * block + 3, damaged=True, arrives_at=2)]
        )


@pytest.mark.vllm_engine(kv_transfer="offload")
def test_offload_and_reload(engine, prompts, block):
    """Another request overwrites the blocks before the reload, so a load of nothing shows."""
    first = [
        Request(prompts.of_length(n), phase=i) for i, n in enumerate([2 * block + 3, 3 * block])
    ]
    other = Request(prompts.of_length(2 * block + 3), phase=2, calls=["reset_prefix_cache"])
    again = [r.but(phase=r.phase + 3, calls=["reset_prefix_cache"]) for r in first]
    prove_loads(engine, engine.verify([*first, other, *again]), 3, 4)
