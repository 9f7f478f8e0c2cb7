"""In float32, the limit grows with what a last bit of the rotary frequencies does, and no more."""

import json
import subprocess
import sys

import pytest

from tests import honest
from vllm_spyre_tests import Output, Prompts, Request, Transcript
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge import Judge

_ANOTHER_DEVICE = """
import json, sys, torch, transformers
folder, prompt = json.load(sys.stdin)
model = transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float32)
rotary, answers = model.model.rotary_emb, {}
exact = rotary.inv_freq
for name, table in {"last bit": exact.nextafter(2 * exact), "wrong": exact * (1 + 4e-6)}.items():
    rotary.inv_freq, ids, past, answers[name] = table, prompt, None, []
    for _ in range(8):
        with torch.inference_mode():
            out = model(torch.tensor([ids]), past_key_values=past, logits_to_keep=1)
        top = out.logits[0, -1].log_softmax(-1).topk(5)
        answers[name].append(dict(zip(top.indices.tolist(), top.values.tolist())))
        ids, past = top.indices[:1].tolist(), out.past_key_values
json.dump(answers, sys.stdout)
"""


@pytest.fixture(scope="module")
def long(references):
    return references.of("tiny-long", None, "decoder", False)


@pytest.mark.long
def test_at_32768_tokens_a_last_bit_passes_and_a_few_dozen_do_not(long):
    request = Request(Prompts(long, "long").of_length(32760))
    given = json.dumps([str(long.folder), request.prompt])
    answers = subprocess.check_output(
        [sys.executable, "-c", _ANOTHER_DEVICE], input=given, text=True
    )
    verdicts = {}
    for name, steps in json.loads(answers).items():
        tokens = [int(next(iter(step))) for step in steps]
        output = Output(request=0, tokens=tokens, logprobs=steps, finish_reason="length")
        right = Judge(honest.FLOAT32, long, FEATURES).expected(request, output)
        text = "".join(token.piece for token in right.tokens)
        errors = [
            abs(value - token.logprobs[id_])
            for step, token in zip(output.logprobs, right.tokens, strict=True)
            for id_, value in step.items()
        ]
        assert max(errors) > 1e-3, "the limit of short contexts would have let it pass too"
        transcript = Transcript(requests=[request], outputs=[output.but(text=text)])
        verdicts[name] = honest.verdict(long, transcript)
    assert (verdicts["last bit"].outcome, verdicts["wrong"].codes[0]) == ("passed", "logprob.value")


@pytest.mark.parametrize("length", [100, 4000])
def test_a_shorter_context_keeps_its_limit(long, length):
    request = Request(Prompts(long, "short").of_length(length), max_tokens=2)
    output = long.greedy(request).but(finish_reason="length")
    wrong = honest.shifted(Transcript(requests=[request], outputs=[output]), -2e-3)
    assert "logprob.value" in honest.verdict(long, wrong).codes
