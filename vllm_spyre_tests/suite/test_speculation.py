"""Speculative decoding changes how many tokens a step gives, and nothing else."""

import random

import pytest

from vllm_spyre_tests import Capability, Request, assert_matches_reference, requires
from vllm_spyre_tests.suite._inputs import SHORT

pytestmark = pytest.mark.speculative
_PROMPT_LENGTH, _MAX_TOKENS = 24, 20


def prove_drafts(engine, transcript):
    """Check the run against Hugging Face. It is inconclusive unless drafts were both accepted and
    rejected.
    """
    assert_matches_reference(transcript)
    if counts := transcript.counts:
        drafted, accepted = counts.drafted_tokens, counts.accepted_tokens
    else:
        outputs = transcript.outputs
        drafted = sum(sum(output.drafts.values()) for output in outputs)
        # Each token of a step beyond its first is an accepted one.
        accepted = sum(len(out.token_steps) - len(set(out.token_steps)) for out in outputs)
    if not 0 < accepted < drafted:
        engine.inconclusive(f"{accepted} of {drafted} drafted tokens were accepted")


@requires(Capability.RAW_LOGPROBS)  # vLLM's V0 gives placeholders for logprobs when it speculates
@pytest.mark.vllm_engine(speculation="ngram")
def test_speculation_is_done_or_refused(engine, prompts):
    """A backend that lacks speculative decoding may refuse to start."""
    transcript = engine.verify([Request(prompts.of_length(4) * 6, max_tokens=_MAX_TOKENS)] * 2)
    if not any(output.drafts for output in transcript.outputs):
        engine.inconclusive("the engine ignored speculative_config, or found nothing to draft")


@requires(Capability.SPECULATION)
class Speculation:
    """The tests of every drafter. A subclass's `ask` makes a request that it can draft for."""

    def test_speculation_in_a_changing_batch(self, engine, prompts):
        requests = [
            self.ask(prompts, n, arrives_at=n, max_tokens=_MAX_TOKENS - n) for n in range(6)
        ]
        requests[1] = requests[1].but(aborted_at=5)
        requests[2] = requests[2].but(logprobs=None)
        plain = Request(prompts.of_length(SHORT), max_tokens=_MAX_TOKENS, arrives_at=1)
        prove_drafts(engine, engine.run([*requests, plain]))

    def test_speculation_across_block_edges_and_at_the_limit(self, engine, prompts):
        """A rejected draft leaves stale KV entries, and a draft at `max_model_len` has no room."""
        block = engine.shapes.block
        engine.need_room(2 * block, _MAX_TOKENS)
        lengths = [block - 5, 2 * block - 6, block - 2, engine.longest_prompt(_MAX_TOKENS)]
        short = [self.ask(prompts, n) for n in range(len(lengths))]
        transcript = engine.run(
            request.but(prompt=(prompts.of_length(length) + request.prompt)[-length:])
            for request, length in zip(short, lengths, strict=True)
        )
        prove_drafts(engine, transcript)

    def test_drafts_after_chunks_and_cache_hits(self, engine, prompts):
        """Chunked prefill and prefix cache hits must fill the drafter's own KV cache too."""
        length = min(2 * engine.shapes.chunk + 5, engine.longest_prompt(_MAX_TOKENS))
        start = prompts.of_length(length - _PROMPT_LENGTH)
        short = [self.ask(prompts, n, phase=n // 2) for n in range(4)]
        prove_drafts(engine, engine.run(r.but(prompt=start + r.prompt) for r in short))

    @pytest.mark.sampling
    @pytest.mark.parametrize("stop", ["max_tokens", "stop_token_ids", "stop"])
    def test_speculation_stops_inside_a_draft(self, engine, prompts, stop):
        prompts = prompts.reseeded("stops")
        # The baseline is a first run, which tells where a step gives several tokens.
        baseline = engine.baseline(self.ask(prompts, n) for n in range(16))
        requests = []
        for request, output in zip(baseline.requests, baseline.outputs, strict=True):
            for at, token in enumerate(output.tokens[:-1]):
                text = prompts.decode([token])
                inside = output.step_of(at) == output.step_of(at + 1)
                new = text.strip() and text not in prompts.decode(output.tokens[:at])
                if inside and (new or stop == "max_tokens"):
                    value = {"max_tokens": at + 1, "stop_token_ids": [token], "stop": [text]}[stop]
                    requests.append(request.but(**{stop: value}))
                    break
        engine.inconclusive("no draft was accepted", unless=requests)
        engine.verify(requests)

    @pytest.mark.sampling
    def test_speculation_with_penalties(self, engine, prompts):
        """The penalties on a draft's token must count the draft's earlier tokens."""
        rows = [{"frequency_penalty": 0.5}, {"presence_penalty": 2.0}, {"repetition_penalty": 1.5}]
        requests = [self.ask(prompts, n, **rows[n % 3]) for n in range(6)]
        prove_drafts(engine, engine.run(requests))

    @pytest.mark.sampling
    def test_speculation_with_min_tokens(self, engine, prompts):
        """Each request would stop on the very first token at which `min_tokens` lets it."""
        baseline = engine.baseline(self.ask(prompts.reseeded("minimum"), n) for n in range(8))
        requests = [
            request.but(min_tokens=2 + n, stop_token_ids=[baseline[n].tokens[2 + n]])
            for n, request in enumerate(baseline.requests)
        ]
        prove_drafts(engine, engine.run(requests))

    @pytest.mark.sampling
    @pytest.mark.parametrize(
        "cut", [{}, {"top_p": 0.7}, {"top_k": 2}], ids=["whole", "top_p", "top_k"]
    )
    def test_speculative_draws_follow_the_distribution(self, engine, prompts, cut):
        """Accepting too readily makes a draft's tokens likelier than the model has them."""
        tokens = min(engine.room(_PROMPT_LENGTH), 60)
        requests = [
            self.ask(prompts, n % 8, temperature=0.7, max_tokens=tokens, **cut)
            for n in range(8 if cut else 32)
        ]
        prove_drafts(engine, engine.run([*requests, self.ask(prompts, 8)]))

    @pytest.mark.server
    def test_speculation_over_http(self, engine, prompts):
        requests = [self.ask(prompts, n, stream=n % 2, arrives_at=n) for n in range(6)]
        plain = Request(prompts.of_length(SHORT), max_tokens=_MAX_TOKENS)
        prove_drafts(engine, engine.run([*requests, plain]))


@pytest.mark.vllm_engine(speculation="ngram")
class TestNgram(Speculation):
    """Drafts are looked up in the request's own tokens."""

    def ask(self, prompts, number, **fields):
        """Allow only the few tokens that the prompt is made of, so an n-gram is often right."""
        draw = random.Random(number)
        words = draw.sample(sorted(set(prompts.encode(prompts.corpus, special=False))), 4)
        prompt = prompts.of_length(_PROMPT_LENGTH, start=draw.choices(words, k=_PROMPT_LENGTH))
        return Request(prompt, allowed_token_ids=words, **{"max_tokens": _MAX_TOKENS, **fields})


class ByAModel(Speculation):
    """The base for drafters that are models, which can draft for any prompt."""

    def ask(self, prompts, number, **fields):
        return Request(
            prompts.of_length(_PROMPT_LENGTH - number), **{"max_tokens": _MAX_TOKENS, **fields}
        )


@pytest.mark.vllm_engine(speculation="draft_model")
class TestDraftModel(ByAModel):
    """Drafts come from a model that is nearly the same."""


@pytest.mark.vllm_engine(speculation="eagle")
class TestEagle(ByAModel):
    """Drafts come from a head that reads the model's hidden states."""
