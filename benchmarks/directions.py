"""What the check of directions costs on SmolLM2, cut to several depths. It runs on one thread."""

import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from vllm_spyre_tests._models import locate
from vllm_spyre_tests._records.expected import Query
from vllm_spyre_tests._records.requests import Request

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DEPTHS, _POSITIONS, _TOKENS, _LOGPROBS = (10, 20, 30), 256, 20, 16


def _seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def _cut(source: Path, folder: Path, layers: int) -> None:
    config = json.loads((source / "config.json").read_text()) | {"num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config))
    for path in source.iterdir():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path)


def _row(layers: int) -> str:
    import torch

    from vllm_spyre_tests._reference.generative import Generative
    from vllm_spyre_tests._reference.text import Text

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        _cut(locate.fetch(_MODEL, None, None), Path(folder), layers)
        model = Generative(
            folder, Text(folder, False), seq2seq=False, trust_remote_code=False, features=()
        )
    prompt = [position * 7 for position in range(_POSITIONS - _TOKENS)]
    query = Query(request=Request(prompt), tokens=tuple(range(_TOKENS)))
    ids, errors = [list(range(_LOGPROBS))] * _TOKENS, [[1.0] * _LOGPROBS] * _TOKENS
    model.expect([query])
    judging, before = _seconds(lambda: model.expect([query])), _peak()
    listing = _seconds(lambda: model.directions.listed)
    request = _seconds(lambda: model.directions.project(query, ids, [errors, errors]))
    cells = [str(layers), str(len(model.directions.listed))]
    cells += [f"{seconds:.2f} s" for seconds in (listing, request, judging)]
    return f"| {' | '.join(cells)} | {_peak():.2f} GB | {before:.2f} GB |"


if __name__ == "__main__":
    print("| Layers | Directions | Once | A request | Judging it | Peak memory | Without |")
    print("|---" * 7 + "|")
    spawned = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawned, max_tasks_per_child=1) as pool:
        print(*pool.map(_row, _DEPTHS), sep="\n")
