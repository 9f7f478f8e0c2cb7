"""The engine reads every value of a model's configuration, and confuses no two of its sizes.

In place of each model it loads a copy with no coincidences, which `_models/distinct.py` describes.
"""

import pytest

from vllm_spyre_tests import Image, Request
from vllm_spyre_tests.suite._inputs import NATURAL, pooling_request

_MISREAD = {"with_misread_fields": True, "zeroed_memory": True}
"""An engine that misreads a field may leave a tensor unwritten, which would give NaN by chance."""


@pytest.mark.architecture
@pytest.mark.decoder
@pytest.mark.embedding
@pytest.mark.scoring
@pytest.mark.vllm_engine(distinct=0, each=[{}, _MISREAD])
def test_distinct_configuration(engine, prompts):
    if engine.kind != "decoder":
        engine.verify(pooling_request(engine, prompts, text) for text in NATURAL[:2])
        return
    requests = [Request(prompts.encode(text), max_tokens=4) for text in NATURAL[:2]]
    if engine.facts.multimodal:  # A prompt of whole chunks needs no padding.
        images = [Image(seed=1, width=32, height=32)]
        messages = prompts.filled("What is in <image>? ...", images, engine.shapes.chunk)
        if engine.room(len(prompt := prompts.chat(messages, images))) >= 4:
            requests.append(Request(prompt, messages=messages, images=images, max_tokens=4))
    engine.verify(requests)
