from vllm_spyre_tests import Capability, Request, assert_matches_reference, requires

pytest_plugins = ["vllm_spyre_tests.plugin"]


@requires(Capability.JOIN_MID_DECODE)
def test_a_request_joins(engine, prompts):
    transcript = engine.run(
        [Request(prompts.of_length(70), max_tokens=12), Request(prompts.of_length(9), arrives_at=3)]
    )
    assert transcript.largest_batch == 2
    assert_matches_reference(transcript)
