"""Each of the kit's interfaces, with no vLLM. `.ci/run oldest` runs these on the oldest dependencies."""

import pytest

from tests.kit import HEADER, ONE_ENGINE, ROOT, beside, serving
from vllm_spyre_tests import Adapter, Request, installed_version
from vllm_spyre_tests._records import Query

_OWN = """
@pytest.mark.server
@pytest.mark.parametrize("number", range(2))
def test_it(engine, number):
    engine.verify([Request([257, 84], max_tokens=2, logprobs=None)])
"""


@pytest.mark.long
def test_a_wrong_server_is_failed_by_two_workers_and_its_report_is_judged_again(kit):
    choice = {"index": 0, "text": "AB", "token_ids": [65, 66], "finish_reason": "length"}
    usage = {"prompt_tokens": 2, "completion_tokens": 2, "total_tokens": 4}
    reply = {"choices": [choice], "usage": usage, "data": [{"id": "tiny-llama"}]}
    own = kit.write("test_own.py", HEADER + _OWN)
    with serving(lambda handler: handler.reply(reply)) as url:
        engine = ("--base-url", url, "--model", "tiny-llama", "--backend", "eager")
        result = kit("check", *engine, own, "-n2", "--junitxml=junit.xml")
    judged = kit("judge", "report", report="judged")
    for run in (result, judged):
        assert (run.code, run.report["summary"]["failed"]) == (1, 2)
        assert all("token.pick" in case["codes"] for case in run.report["cases"])
    assert kit("compare", "report", "judged", report=None).code == 0


@pytest.mark.long
def test_a_stored_run_in_16_bits_is_judged(kit):
    result = kit("judge", ROOT / "tests/stored/format-2/run")
    checks = result.case("test_one_request")["checks"]
    assert {"name": "directions", "answer": "holds"}.items() <= checks[-1].items()


@pytest.mark.parametrize("kind", ["embedding", "scoring"])
def test_the_reference_pools(references, kind):
    model = references.of(f"tiny-narrow-{kind}", None, kind, False)
    query = Query(
        request=Request([1], text="a ferry", text_pair="a boat" * (kind == "scoring") or None)
    )
    ((effect,),) = model.effects([query], [None], model.directions[:1])
    assert len(effect) == len(model.expect([query])[0].vector)
    assert model.typical_rounding("float32").spread < model.typical_rounding("bfloat16").spread


@pytest.mark.skipif(not installed_version("peft"), reason="it needs the extra `lora`")
def test_the_reference_takes_an_adapter(tiny):
    plain = Query(request=Request([1, 2]), tokens=[3])
    adapted = plain.but(request=plain.request.but(adapter=Adapter(seed=0, rank=4)))
    before, changed = tiny.expect([plain, adapted])
    assert before.tokens[0].logprobs[3] != pytest.approx(changed.tokens[0].logprobs[3], abs=0.01)


@pytest.mark.skipif(not installed_version("vllm-spyre"), reason="it needs the default stack")
def test_the_suite_runs_under_the_pytest_that_vllm_spyre_pins(warm):
    older = beside(warm.folder / "older", "pytest==8.3.4", "pytest-xdist==3.6.1")
    assert warm("check", *ONE_ENGINE, "-m", "basic", "-n2", PYTHONPATH=older).code == 0
