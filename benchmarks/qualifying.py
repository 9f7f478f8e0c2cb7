"""Checks the figures of `qualify` against other ways of measuring them, in the default stack.

- `slowdown` plants a quarter more time in each decode step, and counts what `compare` calls worse.
- `kl` rounds the plugin's weights to 4 bits, and computes the same KL divergence in transformers.
- `serve` measures one running server with `qualify` and with `vllm bench serve`.
"""

import argparse
import contextlib
import itertools
import json
import os
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from faultbank.planting import Patch, planted
from faultbank.scratch import Scratch
from vllm_spyre_tests._cli import qualify
from vllm_spyre_tests._cli.main import main as kit
from vllm_spyre_tests._models import locate
from vllm_spyre_tests._processes.containment import CONTAINED
from vllm_spyre_tests._report import Comparison, stored

_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_STEP = "output = self.model_runner.execute_model(scheduler_output)"
_SLOW_STEP = f"""began = time.perf_counter()
        {_STEP}
        if set(scheduler_output.num_scheduled_tokens.values()) == {{1}}:
            end = began + 1.25 * (time.perf_counter() - began)
            while time.perf_counter() < end:
                pass"""
_UNCHANGED = Patch(id="unchanged", file="v1/worker/spyre_worker.py", edits=())
SLOWER = _UNCHANGED.but(id="slower", edits=[(_STEP, _SLOW_STEP)])
_CAST = "param.data = param.data.to(dtype=torch.float32)"
_ROUNDING = """
if "layers." in name and param.ndim == 2:
    groups = param.data.float().reshape(-1, 32)
    unit = groups.abs().amax(1, keepdim=True).clamp(min=1e-30) / 7
    param.data = ((groups / unit).round() * unit).reshape(param.shape)
"""
FOUR_BITS = Patch(
    id="four-bits",
    file="model_executor/model_loader/spyre.py",
    edits=[(_CAST, _CAST + _ROUNDING.replace("\n", "\n" + 12 * " "))],
)


def _qualified(scratch: Scratch, patch: Patch, model: str, report: Path) -> Path:
    def run() -> int:
        with mock.patch.object(qualify, "Services", return_value=scratch.services):
            return kit(["qualify", "--model", model, "--report", str(report)])

    with planted(patch, scratch.plugin), mock.patch.object(scratch.services, "close"):
        scratch.run(run, patch, ["eager"], Path(f"{report}.log"))
    return report


def slowdown(scratch: Scratch, folder: Path, model: str = "tiny-llama") -> None:
    """Each run is compared with the unchanged one before it."""
    plain, slowed = list[Path](), list[tuple[Path, Path]]()
    for number in range(21):
        plain.append(_qualified(scratch, _UNCHANGED, model, folder / f"plain{number}"))
        if number % 2:
            slowed.append((plain[-1], _qualified(scratch, SLOWER, model, folder / f"slow{number}")))
    for name, pairs in {"unchanged": [*itertools.pairwise(plain)], "slowed": slowed}.items():
        compared = [Comparison(*map(stored.read, pair)) for pair in pairs]
        print(*(f"  {comparison.story}" for comparison in compared), sep="\n")
        print(f"{name}: {sum(c.headline == 'worse' for c in compared)} of {len(pairs)} are worse")


def kl(scratch: Scratch, folder: Path, model: str = _SMOLLM) -> None:
    report = _qualified(scratch, FOUR_BITS, model, folder / "four-bits")
    (quality,) = json.loads((report / "report.json").read_text())["quality"]
    print(f"qualify: {quality['verdict']}, with a mean KL of {quality['kl_mean']}")
    whole, listed = zip(*_direct_divergences(report, model), strict=True)
    print(f"transformers: {statistics.mean(listed):.5g} over the engine's top 20 and the rest")
    print(f"transformers: {statistics.mean(whole):.5g} over the whole vocabulary")


def _direct_divergences(report: Path, model: str) -> Iterator[tuple[float, float]]:
    import torch
    from transformers import AutoModelForCausalLM

    folder = locate.fetch(model, None, None)
    right, rounded = (AutoModelForCausalLM.from_pretrained(folder).float() for _ in range(2))
    for name, param in rounded.named_parameters():
        exec(_ROUNDING, {"name": name, "param": param})
    for path in sorted(report.glob("transcripts/*-quality*")):
        (transcript,) = json.loads(path.read_text())["transcripts"]
        for request, output in zip(transcript["requests"], transcript["outputs"], strict=True):
            ids = torch.tensor([request["prompt"] + output["tokens"][:-1]])
            with torch.no_grad():
                rows = [m(ids).logits[0, -len(output["tokens"]) :] for m in (right, rounded)]
            for p, q in zip(*(logits.double().softmax(1) for logits in rows), strict=True):
                top = q.topk(20).indices
                few_p, few_q = (torch.cat([x[top], 1 - x[top].sum(0, True)]) for x in (p, q))
                yield float(p @ (p / q).log()), float(few_p @ (few_p / few_q).log())


def serve(_: Scratch, folder: Path, model: str = _SMOLLM) -> None:
    with _server(model, folder) as (url, environment):
        options = ["--model", model, "--base-url", url]
        kit(["qualify", *options, "--minutes", "4", "--report", str(folder / "served")])
        sizes = ["--random-input-len", "64", "--random-output-len", "24", "--num-prompts", "16"]
        sizes += ["--max-concurrency", "1", "--ignore-eos", "--temperature", "0"]
        result = folder / "bench.json"
        saved = ["--dataset-name", "random", "--save-result", "--result-filename", str(result)]
        subprocess.run(
            ["vllm", "bench", "serve", *options, *sizes, *saved], env=environment, check=True
        )
    theirs: dict[str, Any] = json.loads(result.read_text())
    ours = json.loads((folder / "served/report.json").read_text())["speed"][0]
    for name, value in {
        "first_token_seconds": theirs["median_ttft_ms"] / 1000,
        "between_tokens_seconds": theirs["median_tpot_ms"] / 1000,
        "tokens_per_second": theirs["output_throughput"],
    }.items():
        print(f"{name}: {ours[name]['value']:.4g} by qualify, and {value:.4g} by vllm bench serve")


@contextlib.contextmanager
def _server(model: str, folder: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """The plugin's worker finds its group in `MASTER_ADDR`. Port 0 has it choose a free one."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    plugin = {"DYNAMO_BACKEND": "eager", "USE_CB": "1", "USE_CHUNKED_PREFILL": "1"}
    environment = {**os.environ, **CONTAINED, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    environment |= {f"VLLM_SPYRE_{name}": value for name, value in plugin.items()}
    environment["TORCHDYNAMO_DISABLE"] = "1"
    command = ["vllm", "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--max-model-len", "512", "--max-num-seqs", "4", "--max-num-batched-tokens", "128"]
    url, log = f"http://127.0.0.1:{port}", (folder / "server.log").open("w")
    with log, subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server:
        try:
            for _ in range(300):
                with (
                    contextlib.suppress(OSError),
                    urllib.request.urlopen(f"{url}/health", timeout=5),
                ):
                    break
                time.sleep(1)
            yield url, environment
        finally:
            server.terminate()


def main() -> None:
    parts = {part.__name__: part for part in (slowdown, kl, serve)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.qualifying", description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the reports here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        scratch = Scratch(folder)
        scratch.copy("vllm-spyre")
        scratch.services.threads = os.cpu_count() or 1
        with contextlib.closing(scratch.services):
            parts[options.part](scratch, folder, *filter(None, [options.model]))


if __name__ == "__main__":
    main()
