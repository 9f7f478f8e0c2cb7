"""The answers stay right under each switch, which is one of the plugin's environment variables or
one of vLLM's flags. Switches get other values all together, in pairs, or one at a time.
"""

import pytest

from vllm_spyre_tests import Capability, Image, Request
from vllm_spyre_tests.suite._inputs import SHORT, pooling_request

pytestmark = pytest.mark.switches
together = pytest.mark.vllm_engine(switches="together")


def workload(engine, prompts):
    """Make a batch with a long prompt, a seeded request and an abort. The long prompt again and a
    new one follow, each in a later `phase`, which starts when the earlier requests have ended.
    """
    block = engine.shapes.block
    length = min(max(engine.shapes.chunk, 3 * block) + block // 2, engine.longest_prompt(12))
    long = Request(prompts.of_length(length), max_tokens=12)
    sampling = [{}, {"temperature": 1.3, "seed": 4, "top_k": 9}, {"frequency_penalty": -1.0}]
    lengths = (SHORT, 1, SHORT)  # vLLM's CPU engine dies if a seeded prompt is split into chunks
    short = [
        Request(prompts.of_length(lengths[n]), max_tokens=14 - 3 * n, arrives_at=n, **params)
        for n, params in enumerate(sampling)
    ]
    if engine.has(Capability.JOIN_MID_DECODE):
        short.append(Request(prompts.of_length(SHORT), arrives_at=1, aborted_at=3))
    other = Request(prompts.of_length(length), max_tokens=3, phase=2)
    return [long, *short, long.but(phase=1, max_tokens=3), other]


@together
def test_switches(engine, prompts):
    engine.verify(workload(engine, prompts))


@together
@pytest.mark.server
def test_switches_through_the_server(engine, prompts):
    requests = workload(engine, prompts)
    engine.verify(request.but(stream=n % 2) for n, request in enumerate(requests))


@pytest.mark.slow
@pytest.mark.vllm_engine(switches="pairwise")
def test_pairs_of_switches(engine, prompts):
    engine.verify(workload(engine, prompts))


@pytest.mark.slow
@pytest.mark.vllm_engine(switches="alone")
def test_one_switch(engine, prompts):
    engine.verify(workload(engine, prompts))


@together
@pytest.mark.slow
@pytest.mark.multi
def test_switches_on_a_sharded_engine(engine, prompts):
    engine.verify(workload(engine, prompts))


@together
@pytest.mark.vllm_pooling
def test_switches_with_pooling(engine, prompts):
    engine.verify(pooling_request(engine, prompts, length, start=length) for length in (60, 14, 33))


def with_images(engine, prompts):
    requests = [Request(prompts.of_length(SHORT))]
    for seed in (1, 2):
        images = [Image(seed=seed, width=32, height=32)]
        # `filled` puts words in place of the dots, until the prompt is a whole number of chunks.
        messages = prompts.filled("What is in <image> here? ...", images, engine.shapes.chunk)
        requests.append(Request(prompts.chat(messages, images), messages=messages, images=images))
    return requests


@together
@pytest.mark.slow
@pytest.mark.multimodal
def test_switches_with_images(engine, prompts):
    engine.verify(with_images(engine, prompts))


@together
@pytest.mark.slow
@pytest.mark.multimodal
@pytest.mark.multi
def test_switches_with_images_on_a_sharded_engine(engine, prompts):
    engine.verify(with_images(engine, prompts))
