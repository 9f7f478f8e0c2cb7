"""The reference on one sequence. It prints the seconds, and its peak memory before and after."""

import json
import resource
import sys
import time

if __name__ == "__main__":
    from vllm_spyre_tests._models import locate
    from vllm_spyre_tests._records.expected import Query
    from vllm_spyre_tests._records.requests import Request
    from vllm_spyre_tests._reference.generative import Generative
    from vllm_spyre_tests._reference.text import Text

    def answer(length: int) -> None:
        prompt = [position * 7 % 256 for position in range(length - 8)]
        model.expect([Query(request=Request(prompt), tokens=tuple(range(8)))])

    def peak() -> int:
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    folder = str(locate.fetch("tiny-long", None, None))
    model = Generative(
        folder, Text(folder, False), seq2seq=False, trust_remote_code=False, features=()
    )
    answer(16)
    loaded, began = peak(), time.monotonic()
    answer(int(sys.argv[1]))
    print(json.dumps({"seconds": time.monotonic() - began, "loaded": loaded, "peak": peak()}))
