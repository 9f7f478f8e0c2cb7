from vllm_spyre_tests.compat import check_logprobs_close


def test_model(hf_runner, vllm_runner):
    with hf_runner("tiny-llama") as hf:
        expected = hf.generate_greedy_logprobs_limit(["Hello"], 16, 5)
    with vllm_runner("tiny-llama", max_model_len=256) as vllm:
        got = vllm.generate_greedy_logprobs(["Hello"], 16, 5)
    check_logprobs_close(outputs_0_lst=expected, outputs_1_lst=got, name_0="hf", name_1="vllm")
