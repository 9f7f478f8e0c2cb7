"""A LoRA adapter is drawn from a seed, or is a folder in PEFT's format. vLLM must match PEFT.

Your own adapter must be in safetensors. The engine needs `enable_lora`, and above rank 16 a
`max_lora_rank`, which the kit sets only for the `adapters` in the model's configuration. These
tests skip unless `vllm-spyre-tests[lora]` is installed. A test's stored transcript keeps only a
folder's path and fingerprint, so the command `judge` needs the same files at that path.
"""

# A generated adapter changes every attention and MLP projection with a Llama-style name.

import contextlib
import functools
import json
import math
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.files import cache_folder
from vllm_spyre_tests._base.options import EngineOptions, digest
from vllm_spyre_tests._base.packages import installed_version
from vllm_spyre_tests._base.record import validate
from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._config.models import Model
from vllm_spyre_tests._features.base import Feature, RandomRequest
from vllm_spyre_tests._models import by_type, contents, folders, weights
from vllm_spyre_tests._models.weights import Normal
from vllm_spyre_tests._plan.spec import Choice, EngineSpec
from vllm_spyre_tests._records.adapters import SETTINGS_FILE, WEIGHTS_FILE, Adapter
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.support import MatrixRow
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._vllm.hooks import Constructor, HttpCall, OfflineCall

_PROJECTION = re.compile(r"(model\.layers\.\d+\.(?:self_attn|mlp)\.\w+_proj)\.weight")
_SCALING = 3
"""This is alpha over the rank. It is not 1, so that an engine which drops it is caught."""
_GAIN = 0.2
"""For an input of unit size, an adapter adds about this much to a projection's output."""
_MAX_LORA_RANKS = (16, 32, 64, 128, 256, 320, 512)
"""vLLM takes these values of `max_lora_rank`, from its default up."""
_GENERATED_RANKS = (8, 16, 2, 8)
"""The kit generates one adapter for each of these ranks, with its index as the seed."""
_lora_ids: dict[Path, int] = {}
"""In an engine's process, this is the `lora_int_id` of each adapter's folder."""


class Lora(Feature):
    """A request may have an adapter, on an engine that was started with `enable_lora`."""

    markers: Mapping[str, str] = {"lora": "requests with LoRA adapters"}
    rows = (MatrixRow(name=Capability.LORA, error_words=r"lora\w*|adapters?", per_request=True),)

    def check_settings(self, model: Model) -> None:
        for folder in model.entry.adapters:
            validate(Adapter, {"folder": folder}, model.origins["adapters"])
        _max_lora_rank(model.entry.adapters)

    def capability_in_use(self, spec: EngineSpec) -> Capability | None:
        return Capability.LORA if spec.model.engine_args.get("enable_lora") else None

    def choices(self, spec: EngineSpec) -> Iterator[Choice]:
        setup, why_not = spec.setup, spec.why_no(Capability.LORA)
        if not installed_version("peft"):
            why_not = why_not or "adapters are judged by PEFT, which is not installed"
        has_plain_layers = by_type.has_llamas_projections(spec.checkpoint.architecture) and not (
            setup.multimodal or setup.recurrent or spec.checkpoint.experts
        )
        if not (spec.model.adapters or has_plain_layers):
            why_not = (
                why_not or "the kit generates adapters only for plain attention and MLP layers"
            )
        yield Choice(
            factor="lora",
            value="on",
            options={"engine_args": {"enable_lora": True, "max_loras": 8}},
            label="lora8",
            mark="lora",
            why_not=why_not,
        )

    def engine_arguments(self, spec: EngineSpec) -> dict[str, Any]:
        if spec.model.adapters and spec.engine_args.get("enable_lora"):
            return {"max_lora_rank": _max_lora_rank(spec.model.adapters)}
        return {}

    def engine_variables(self, spec: EngineSpec) -> dict[str, str]:
        loads = spec.server and spec.engine_args.get("enable_lora")
        return {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if loads else {}

    def facts(self, config: Any) -> dict[str, Any]:
        return {"adapter_slots": config.lora_config.max_loras if config.lora_config else 0}

    def offline(self, request: Request, call: OfflineCall) -> None:
        if request.adapter and call.folder:
            folder = folder_of(request.adapter, call.folder)
            call.arguments["lora_request"] = Constructor(
                "vllm.lora.request", "LoRARequest", [*_name_and_id(folder), folder]
            )

    def http(self, request: Request, call: HttpCall) -> None:
        """A server that someone else started (no `call.folder`) is sent no adapter's files, and so
        must refuse its name.
        """
        if request.adapter:
            call.model = f"adapter-{digest(request.adapter.compact())}"
        if request.adapter and call.folder:
            path = str(folder_of(request.adapter, call.folder))
            call.setup_posts["/load_lora_adapter"] = {"lora_name": call.model, "lora_path": path}

    @contextlib.contextmanager
    def in_reference(self, request: Request, model: Any, folder: Path) -> Iterator[None]:
        if request.adapter is None:
            yield
            return
        try:
            from peft import PeftModel
        except ImportError as error:
            raise UsageError(
                f"LoRA adapters are judged by PEFT: {error}. Install vllm-spyre-tests[lora]"
            ) from None
        wrapper = PeftModel.from_pretrained(model, folder_of(request.adapter, folder))
        try:
            yield
        finally:
            wrapper.unload()

    def why_unjudgeable(self, spec: EngineSpec) -> str | None:
        if self._serves_adapters(spec) and not installed_version("peft"):
            return "adapters are judged by PEFT: install vllm-spyre-tests[lora]"
        return None

    def why_invalid(self, request: Request, spec: EngineSpec, reference: Reference) -> str | None:
        if request.adapter and not self.capability_in_use(spec):
            return "it has an adapter, and engine.engine_args has no enable_lora"
        return None

    def random_fields(self, request: RandomRequest) -> dict[str, Any]:
        adapters = adapters_for(request.spec) if self._serves_adapters(request.spec) else []
        if adapters and request.random.random() < 0.7:
            return {"adapter": request.random.choice(adapters)}
        return {}

    def expected_facts(self, spec: EngineSpec) -> dict[str, Any]:
        slots = spec.engine_args.get("max_loras", 1)
        return {"adapter_slots": slots} if self._serves_adapters(spec) else {}

    def engines_to_fuzz(self, spec: EngineSpec, draw: random.Random) -> Iterator[EngineOptions]:
        if Capability.LORA in spec.capabilities and installed_version("peft"):
            slots = draw.choice([1, 2, 8])
            arguments = {"enable_lora": True, "max_loras": slots}
            yield EngineOptions(name=f"lora{slots}", engine_args=arguments)

    def _serves_adapters(self, spec: EngineSpec) -> bool:
        return self.capability_in_use(spec) in spec.capabilities


@functools.cache
def adapters_for(spec: EngineSpec) -> list[Adapter]:
    """Return the user's adapters, and then generated ones if the model has Llama's projections."""
    from_the_user = [Adapter(folder=folder) for folder in spec.model.adapters]
    if not (spec.starts and _projections_of(spec.folder)):  # a skipped engine needs no download
        return from_the_user
    return [
        *from_the_user,
        *(Adapter(seed=n, rank=rank) for n, rank in enumerate(_GENERATED_RANKS)),
    ]


def _name_and_id(folder: Path) -> tuple[str, int]:
    number = _lora_ids.setdefault(folder, len(_lora_ids) + 1)
    return f"adapter-{number}", number


@functools.cache
def folder_of(adapter: Adapter, model: Path) -> Path:
    """Return the folder of the adapter's files. A seeded adapter is generated on first use."""
    if adapter.folder:
        present = validate(Adapter, {"folder": adapter.folder}, "adapter")
        if present.fingerprint != adapter.fingerprint:
            raise UsageError(f"the adapter in {adapter.folder} differs from the one recorded")
        return Path(adapter.folder)
    projections = _projections_of(model)
    name = f"{adapter.seed}-{adapter.rank}-{digest(projections)}"
    write = functools.partial(_write, adapter, projections)
    return folders.ensure(cache_folder("adapters") / name, write)


def _projections_of(model: Path) -> dict[str, tuple[int, ...]]:
    """Return the shape of each linear layer that a generated adapter changes."""
    shapes = contents.tensor_shapes(model).items()
    return {match[1]: shape for name, shape in shapes if (match := _PROJECTION.fullmatch(name))}


def _max_lora_rank(adapters: Sequence[str]) -> int:
    """Return the smallest `max_lora_rank` with which an engine takes all of these adapters."""
    ranks = [0]
    for path in (Path(folder, SETTINGS_FILE) for folder in adapters):
        try:
            settings = json.loads(path.read_bytes())
            ranks += map(int, [settings["r"], *(settings.get("rank_pattern") or {}).values()])
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise UsageError(
                f"{path}: this is no LoRA adapter's configuration: {error!r}"
            ) from None
    return next((rank for rank in _MAX_LORA_RANKS if rank >= max(ranks)), max(ranks))


def _write(adapter: Adapter, projections: dict[str, tuple[int, ...]], folder: Path) -> None:
    rank, tensors = adapter.rank, dict[str, Any]()
    for name, (outputs, inputs) in projections.items():
        down = Normal((rank, inputs), std=1 / math.sqrt(inputs))
        up = Normal((outputs, rank), std=_GAIN / _SCALING / math.sqrt(rank))
        prefix = f"base_model.model.{name}"
        pair = {f"{prefix}.lora_A.weight": down, f"{prefix}.lora_B.weight": up}
        tensors |= weights.draw(pair, seed=f"{adapter.seed} {name}")
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": _SCALING * rank,
        "target_modules": sorted({name.rpartition(".")[2] for name in projections}),
    }
    weights.save(tensors, folder / WEIGHTS_FILE)
    folders.write_json(folder / SETTINGS_FILE, settings)
