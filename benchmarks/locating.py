"""How close a right engine's parts come to the limits by which a fault is located."""

import argparse
import contextlib
import tempfile
from pathlib import Path

from vllm_spyre_tests._config.settings import Options, Settings
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.expected import Query
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._session.prompts import Prompts
from vllm_spyre_tests._session.refused_starts import EngineRefused
from vllm_spyre_tests._session.services import Services
from vllm_spyre_tests._session.session import Session


def closest_call(session: Session, spec: EngineSpec) -> str:
    """Of one request in a batch of three."""
    reference = session.references.of_spec(spec)
    prompts = Prompts(reference, "locating")
    longest = min(200, spec.longest_prompt(8))
    requests = [Request(prompts.of_length(n), max_tokens=8) for n in (9, longest, 30)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "capture.pt")
        transcript = session.engines.run_on_fresh_engine(spec, requests, (1, path))
        if transcript.crash:
            return transcript.crash.cause[:200]
        query = Query(request=requests[1], tokens=transcript[1].tokens)
        found = reference.compare(query, spec.precision, path, transcript[1].logprobs or ())
    if found.obstacle:
        return found.obstacle
    worst = max(found.stages, key=lambda stage: max(stage.shares))
    place = f"layer {worst.layer}, {worst.part}"
    return f"{max(worst.shares):.2f} of its limit ({place}), {len(found.unseen)} tokens unseen"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "mode", "dtype"):
        parser.add_argument(f"--{name}", action="append", default=[])
    parser.add_argument("--config")
    settings = Settings(Options(**vars(parser.parse_args())), Path.cwd())
    with contextlib.closing(Session(settings, Services())) as session:
        for spec in session.specs:
            sharded = spec.executor == "mp" and spec.model.id == "tiny-llama"
            is_plain = spec.setup.kind == "decoder" and not (spec.server or spec.is_rehearsal)
            if spec.starts and is_plain and (spec.is_least_parallel or sharded):
                session.fetch_models([spec])
                with contextlib.suppress(EngineRefused):  # an architecture that it does not claim
                    print(f"{spec.id}: {closest_call(session, spec)}", flush=True)


if __name__ == "__main__":
    main()
