"""LoRA adapters: drawn from a seed, or a folder in PEFT's format. PEFT is their reference.

A generated adapter is on every projection of a model that names them as Llama does. One of yours
needs safetensors. The engine needs `enable_lora`, and above rank 16 a `max_lora_rank`, which the
kit sets only for those in the model's `adapters`. Without the extra `lora`, these tests skip. A
transcript stores a folder's path and fingerprint, so `judge` needs the same files at that path.
"""

import contextlib
import functools
import hashlib
import importlib.util
import json
import math
import random
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, ValidationInfo, model_validator

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.files import cache_folder
from vllm_spyre_tests._base.options import EngineOptions, digest
from vllm_spyre_tests._base.record import Record, validate
from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._features.base import (
    Drawing,
    EngineSpec,
    Feature,
    HttpCall,
    OfflineCall,
    Reference,
    Trait,
)
from vllm_spyre_tests._models import contents, folders

SETTINGS_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_PRODUCT = re.compile(r"(model\.layers\.\d+\.(?:self_attn|mlp)\.\w+_proj)\.weight")
_SCALING = 3
"""Alpha over the rank. It is not 1, so that an engine which drops it is caught."""
_GAIN = 0.2
"""The spread of what an adapter adds to a product, for a unit input."""
_RANKS = (16, 32, 64, 128, 256, 320, 512)
"""The values of `max_lora_rank` that vLLM takes, from its default up."""
_SEEDED_RANKS = (8, 16, 2, 8)
_numbers: dict[Path, int] = {}
"""What an offline engine knows each adapter by."""


class Adapter(Record):
    """Either a `seed` and perhaps a `rank`, or a `folder`."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    rank: PositiveInt = 8
    folder: str | None = None
    """In a scenario file, relative to that file."""
    fingerprint: str | None = None
    """Of the folder's files. It is filled in if it is not given."""

    @model_validator(mode="before")
    @classmethod
    def _find_the_folder(cls, given: Any, info: ValidationInfo) -> Any:
        if not (isinstance(given, dict) and given.get("folder")):
            return given
        folder = (info.context["folder"] if info.context else Path()) / str(given["folder"])
        fingerprint = given.get("fingerprint") or _fingerprint_of(folder)
        return given | {"folder": str(folder.absolute()), "fingerprint": fingerprint}

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.seed is None) == (self.folder is None):
            raise ValueError("give either a seed or a folder")
        return self


class Lora(Feature):
    """A request may have an adapter, on an engine that was started with `enable_lora`."""

    adapter: Annotated[Adapter | None, Trait.INPUT, Trait.WEIGHTS, Capability.LORA] = None

    def offline(self, call: OfflineCall) -> None:
        if self.adapter and call.folder:
            from vllm.lora.request import LoRARequest

            folder = folder_of(self.adapter, call.folder)
            number = _numbers.setdefault(folder, len(_numbers) + 1)
            call.arguments["lora_request"] = LoRARequest(f"adapter-{number}", number, str(folder))

    def http(self, call: HttpCall) -> None:
        """A server that someone else started is given no adapter, and so must refuse the name."""
        if self.adapter:
            call.model = f"adapter-{digest(self.adapter.compact())}"
        if self.adapter and call.folder:
            path = str(folder_of(self.adapter, call.folder))
            call.first["/load_lora_adapter"] = {"lora_name": call.model, "lora_path": path}

    @contextlib.contextmanager
    def in_reference(self, model: Any, folder: Path) -> Iterator[None]:
        if self.adapter is None:
            yield
            return
        try:
            from peft import PeftModel
        except ImportError as error:
            raise UsageError(
                f"LoRA adapters are judged by PEFT: {error}. Install vllm-spyre-tests[lora]"
            ) from None
        wrapper = PeftModel.from_pretrained(model, folder_of(self.adapter, folder))
        try:
            yield
        finally:
            wrapper.unload()

    def problem(self, spec: EngineSpec, reference: Reference) -> str | None:
        if self.adapter and not Lora.started_with(spec):
            return "it has an adapter, and engine.engine_args has no enable_lora"
        return None

    @classmethod
    def drawn(cls, drawing: Drawing) -> dict[str, Any]:
        adapters = adapters_for(drawing.spec) if serves_adapters(drawing.spec) else []
        if adapters and drawing.random.random() < 0.7:
            return {"adapter": drawing.random.choice(adapters)}
        return {}

    @classmethod
    def engines_to_fuzz(cls, spec: EngineSpec, draw: random.Random) -> Iterator[EngineOptions]:
        if Capability.LORA in spec.capabilities and importlib.util.find_spec("peft"):
            slots = draw.choice([1, 2, 8])
            arguments = {"enable_lora": True, "max_loras": slots}
            yield EngineOptions(name=f"lora{slots}", engine_args=arguments)

    @classmethod
    def started_with(cls, spec: EngineSpec) -> Capability | None:
        return Capability.LORA if spec.model.engine_args.get("enable_lora") else None

    @classmethod
    def engine_arguments(cls, spec: EngineSpec) -> dict[str, Any]:
        if spec.model.adapters and spec.engine_args.get("enable_lora"):
            return {"max_lora_rank": rank_to_allow([*map(Path, spec.model.adapters)])}
        return {}

    @classmethod
    def engine_variables(cls, spec: EngineSpec) -> dict[str, str]:
        loads = spec.server and spec.engine_args.get("enable_lora")
        return {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if loads else {}

    @classmethod
    def why_unjudged(cls, spec: EngineSpec) -> str | None:
        if serves_adapters(spec) and not importlib.util.find_spec("peft"):
            return "adapters are judged by PEFT: install vllm-spyre-tests[lora]"
        return None


def serves_adapters(spec: EngineSpec) -> bool:
    return Lora.started_with(spec) in spec.capabilities


@functools.cache
def adapters_for(spec: EngineSpec) -> list[Adapter]:
    """The user's, then seeded ones if the model has the products that they change."""
    own = [Adapter(folder=folder) for folder in spec.model.adapters]
    if spec.url or not products_of(spec.folder):
        return own
    return [*own, *(Adapter(seed=n, rank=rank) for n, rank in enumerate(_SEEDED_RANKS))]


@functools.cache
def folder_of(adapter: Adapter, model: Path) -> Path:
    if adapter.folder:
        present = validate(Adapter, {"folder": adapter.folder}, "adapter")
        if present.fingerprint != adapter.fingerprint:
            raise UsageError(f"the adapter in {adapter.folder} differs from the one recorded")
        return Path(adapter.folder)
    products = products_of(model)
    name = f"{adapter.seed}-{adapter.rank}-{digest(products)}"
    folder = cache_folder("adapters") / name
    return folders.ensure(folder, functools.partial(_write, adapter, products))


def products_of(model: Path) -> dict[str, tuple[int, ...]]:
    """Those that a seeded adapter changes, each with its numbers of outputs and of inputs."""
    shapes = contents.tensor_shapes(model).items()
    return {match[1]: shape for name, shape in shapes if (match := _PRODUCT.fullmatch(name))}


def rank_to_allow(folders: list[Path]) -> int:
    """The `max_lora_rank` of an engine that takes all of these."""
    ranks = [0]
    for path in (folder / SETTINGS_FILE for folder in folders):
        try:
            settings = json.loads(path.read_bytes())
            ranks += map(int, [settings["r"], *(settings.get("rank_pattern") or {}).values()])
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise UsageError(
                f"{path}: this is no LoRA adapter's configuration: {error!r}"
            ) from None
    return next((rank for rank in _RANKS if rank >= max(ranks)), max(ranks))


def _write(adapter: Adapter, products: dict[str, tuple[int, ...]], folder: Path) -> None:
    """With numpy, so that it is the same on every stack."""
    import numpy as np
    from safetensors.numpy import save

    rank, weights = adapter.rank, {}
    for name, (outputs, inputs) in products.items():
        draw = np.random.RandomState(zlib.crc32(f"{adapter.seed} {name}".encode()))
        down = draw.normal(0, 1 / math.sqrt(inputs), (rank, inputs))
        up = draw.normal(0, _GAIN / _SCALING / math.sqrt(rank), (outputs, rank))
        weights[f"base_model.model.{name}.lora_A.weight"] = down.astype("<f4")
        weights[f"base_model.model.{name}.lora_B.weight"] = up.astype("<f4")
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": _SCALING * rank,
        "target_modules": sorted({name.rpartition(".")[2] for name in products}),
    }
    folder.mkdir(exist_ok=True)
    (folder / WEIGHTS_FILE).write_bytes(save(weights, metadata={"format": "pt"}))
    (folder / SETTINGS_FILE).write_text(json.dumps(settings, indent=2))


def _fingerprint_of(folder: Path) -> str:
    files = hashlib.sha256()
    for name in (SETTINGS_FILE, WEIGHTS_FILE):
        try:
            files.update((folder / name).read_bytes())
        except OSError as error:
            raise ValueError(
                f"{folder / name}: cannot read this adapter: {error.strerror}"
            ) from None
    return files.hexdigest()
