"""One short workload runs on each engine of the covering array. It mixes the features of requests,
and is inconclusive unless it used every feature that the engine was started with.
"""

import pytest

from vllm_spyre_tests import Capability, Request
from vllm_spyre_tests.suite._inputs import batch_that_outgrows_pool, held_back
from vllm_spyre_tests.suite._mixed import mixed_workload


@pytest.mark.combinations
def test_combination(engine, prompts):
    requests = mixed_workload(engine, prompts)
    if (cache := engine.combination.get("cache", "roomy")) != "roomy":
        last = max(request.phase for request in requests)
        requests += [r.but(phase=last + 1) for r in _too_much_for(engine, prompts, cache)]
    if engine.combination.get("sizes") == "past_caps":
        engine.inspect("sizes")  # If the engine lowers a size, its log must say so.
    # A server's metrics do not add up after an abort, so there an abort gets a batch of its own.
    is_server = engine.combination.get("interface") == "server"
    aborted = [request for request in requests if is_server and request.aborted_at is not None]
    transcript = engine.run(engine.avoiding_known_failures(r for r in requests if r not in aborted))
    if aborted:
        engine.run(engine.avoiding_known_failures([requests[1], *aborted]))
    unused = [name for name, was_used in _uses(engine, transcript) if not was_used]
    engine.inconclusive(f"the workload had no {' and no '.join(unused)}", unless=not unused)


def _too_much_for(engine, prompts, cache):
    """Make a batch that outgrows the pool (the KV cache), or the limit on batch times length."""
    if cache == "tight_pool":
        return batch_that_outgrows_pool(engine, prompts)
    short = [Request(prompts.of_length(3), max_tokens=5) for _ in range(engine.slots - 1)]
    length = engine.shapes.volume // engine.slots + 1
    return [Request(prompts.of_length(length), max_tokens=2 * engine.slots), *short]


def _uses(engine, transcript):
    """Yield each thing that the engine's values call for, and whether the workload had it.

    The kit has read back the sizes, the mode, the dtype and the workers as the engine started. A
    server does not tell its steps, so there the lengths of the prompts stand for them.
    """
    if engine.kind != "decoder":
        return
    values, outputs, counts = engine.combination, transcript.outputs, transcript.counts
    answered = [transcript.requests[output.request] for output in outputs if output.tokens]
    longest = max((len(request.prompt) for request in answered), default=0)
    if engine.has(Capability.CHUNKED_PREFILL) and engine.room(engine.shapes.chunk + 1) > 3:
        yield "prompt in several chunks", longest > engine.shapes.chunk
    if engine.has(Capability.PREFIX_CACHING) and longest > engine.shapes.chunk:
        hits = counts.cache_hits if counts else sum(output.cached_tokens for output in outputs)
        yield "hit of the prefix cache", hits
    if engine.facts.multimodal:
        yield "image", any(request.images for request in answered)
    if values.get("lora") == "on":
        yield "adapter", any(request.adapter for request in answered)
    if values.get("speculation", "off") != "off":
        yield "draft", counts.drafted_tokens if counts else any(out.drafts for out in outputs)
    if values.get("kv_transfer", "off") != "off":
        yield "load from the connector", any((transcript.loaded or {}).values())
    if values.get("cache", "roomy") != "roomy" and transcript.steps:
        yield "request that was held back", held_back(engine, transcript)
