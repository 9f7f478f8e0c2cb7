"""A short workload that has a little of everything that the engine can do."""

from vllm_spyre_tests import Capability, Constraint, Engine, Image, Prompts, Request
from vllm_spyre_tests.suite._inputs import NATURAL, SHORT, pooling_request

_TOKENS = 8


def mixed_workload(engine: Engine, prompts: Prompts) -> list[Request]:
    """Return requests for any kind of model. A `phase` starts when the earlier ones have ended."""
    if engine.kind == "decoder":
        return _for_a_decoder(engine, prompts)
    if engine.kind == "encoder_decoder":
        start = prompts.decoder_prompt(None)
        return [
            Request(
                start, encoder_prompt=prompts.encode(text), max_tokens=_TOKENS - n, arrives_at=n
            )
            for n, text in enumerate(NATURAL[:3])
        ]
    lengths = (min(engine.longest_prompt(), 100), 14, 33)
    return [pooling_request(engine, prompts, length, start=length) for length in lengths]


def _for_a_decoder(engine: Engine, prompts: Prompts) -> list[Request]:
    """Make a batch that requests join and leave, and then send its long prompt again."""
    shapes, values = engine.shapes, engine.combination
    # Some plugins reuse only whole chunks from the prefix cache, and never a prompt's last.
    wanted = 2 * max(shapes.chunk if engine.has(Capability.CHUNKED_PREFILL) else 0, shapes.block)
    # Near the end of the context vLLM stops drafting, for the whole batch.
    speculates = values.get("speculation", "off") != "off"
    length = min(wanted - 3, engine.longest_prompt(2 * _TOKENS if speculates else _TOKENS))
    long = Request(prompts.of_length(length), max_tokens=_TOKENS)
    if values.get("parallel") == "data":  # Each copy of the model has a prefix cache of its own.
        long = long.but(rank=1)
    text = NATURAL[0]
    # A drafter that looks up n-grams needs an answer that repeats the prompt.
    few = prompts.of_length(4)[1:]
    batch = [
        long,
        Request(prompts.encode(text), text=text, max_tokens=3, temperature=1.3, top_k=9, seed=4),
        Request(prompts.of_length(1, start=few[:1]) + few * 4, max_tokens=_TOKENS, arrives_at=1),
        Request(prompts.of_length(SHORT), max_tokens=_TOKENS, arrives_at=2, frequency_penalty=-1.0),
    ]
    if speculates:
        batch[2] = batch[2].but(allowed_token_ids=few)
    if engine.has(Capability.JOIN_MID_DECODE):
        batch.append(Request(prompts.of_length(SHORT), max_tokens=16, arrives_at=1, aborted_at=5))
    if engine.has(Capability.STRUCTURED_OUTPUT):
        choice = Constraint(choice=("yes", "no"))
        batch.append(Request(prompts.of_length(SHORT), constraint=choice, ignore_eos=False))
    if values.get("lora") == "on":
        for row, adapter in zip((1, 3), engine.adapters, strict=False):
            batch[row] = batch[row].but(adapter=adapter)
    if engine.facts.multimodal:  # A prompt of whole chunks needs no padding.
        batch += _with_an_image(engine, prompts, shapes.chunk) or _with_an_image(engine, prompts, 1)
    if engine.facts.multimodal and engine.has(Capability.PREFIX_CACHING):
        for request in _with_an_image(engine, prompts, wanted):
            batch += [request.but(max_tokens=2, arrives_at=0, phase=phase) for phase in (0, 1)]
    if engine.has(Capability.PREFIX_CACHING):
        batch.append(long.but(phase=1, max_tokens=2))
    if values.get("kv_transfer", "off") != "off":
        length = min(shapes.block + 3, shapes.chunk)
        batch.append(Request(prompts.of_length(length), prefilled=length, max_tokens=3, phase=2))
    return [
        request.but(max_tokens=min(request.max_tokens, room), stream=bool(row % 2))
        for row, request in enumerate(batch)
        if (room := engine.room(len(request.prompt))) > 0
    ]


def _with_an_image(engine: Engine, prompts: Prompts, multiple: int) -> list[Request]:
    """Make a request whose prompt is a multiple of so many tokens, if the context has room for it."""
    images = [Image(seed=multiple, width=32, height=32)]
    messages = prompts.filled("What is in <image> here? ...", images, multiple)
    if engine.room(len(prompt := prompts.chat(messages, images))) < 4:
        return []
    return [Request(prompt, messages=messages, images=images, max_tokens=4, arrives_at=1)]
