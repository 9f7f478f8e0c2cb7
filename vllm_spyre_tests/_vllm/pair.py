"""Two offline engines, of which one prefills and the other decodes.

The first is sent `max_tokens=1` and `do_remote_decode`, and its `kv_transfer_params` go with the
request to the second. A failed load is staged by cutting the connector's files short, so that test
is inconclusive with a connector that keeps none in `{scratch}`.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from vllm_spyre_tests._records.scenarios import Request
from vllm_spyre_tests._records.transcripts import Transcript
from vllm_spyre_tests._vllm.offline import OfflineEngine

_FOR_A_REMOTE_DECODE = {"do_remote_decode": True, "do_remote_prefill": False}


class Pair:
    """The transcript is that of the engine which decodes, where any fault of the other's shows."""

    def __init__(self, prefill: OfflineEngine, decode: OfflineEngine, scratch: Path) -> None:
        self._prefill, self._decode, self._scratch = prefill, decode, scratch
        self.facts, self.child = decode.facts, decode.child

    def run(self, requests: Sequence[Request]) -> Transcript:
        sent = list(requests)
        for damaged in (False, True):
            indices = [i for i, r in enumerate(requests) if r.prefilled and r.damaged == damaged]
            if not indices:
                continue
            earlier = self._files()
            first = self._prefill.run([_for_the_prefill(requests[i], phase=i) for i in indices])
            if crash := first.crash:
                crash = crash.but(cause=f"in the engine that prefills, {crash.cause}")
                return Transcript(requests=tuple(requests), crash=crash)
            for index, output in zip(indices, first.outputs, strict=True):
                sent[index] = sent[index].but(kv_transfer_params=output.kv_transfer_params)
            for path in self._files() - earlier if damaged else ():
                os.truncate(path, path.stat().st_size // 2)
        transcript = self._decode.run(sent).but(requests=tuple(requests))
        if any(request.damaged for request in requests) and not self._files():
            trouble = "the connector keeps no file that the kit could damage"
            return transcript.but(unreadable=transcript.unreadable | {"connector": trouble})
        return transcript

    def close(self) -> None:
        self._decode.close()

    def _files(self) -> set[Path]:
        return {path for path in self._scratch.rglob("*") if path.is_file()}


def _for_the_prefill(request: Request, phase: int) -> Request:
    return Request(
        request.prompt[: request.prefilled],
        max_tokens=1,
        logprobs=None,
        phase=phase,
        adapter=request.adapter,
        cache_salt=request.cache_salt,
        kv_transfer_params=_FOR_A_REMOTE_DECODE,
    )
