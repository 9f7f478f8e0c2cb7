"""A LoRA adapter in a request."""

import hashlib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, ValidationInfo, model_validator

from vllm_spyre_tests._base.record import Record

SETTINGS_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"


class Adapter(Record):
    """A LoRA adapter. Give a `seed` and perhaps a `rank` to generate one, or else a `folder`."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    """The kit draws the adapter's weights from this seed."""
    rank: PositiveInt = 8
    """The LoRA rank of a generated adapter."""
    folder: str | None = None
    """A folder with an adapter in PEFT's format. In a scenario file, the path is relative to that
    file.
    """
    fingerprint: str | None = None
    """A digest of the folder's files, which the kit fills in if it is not given."""

    @model_validator(mode="before")
    @classmethod
    def _find_the_folder(cls, given: Any, info: ValidationInfo) -> Any:
        if not (isinstance(given, dict) and given.get("folder")):
            return given
        # The context has the folder of the scenario file (a list of requests) that is being read.
        folder = (info.context["folder"] if info.context else Path()) / str(given["folder"])
        fingerprint = given.get("fingerprint") or _fingerprint_of(folder)
        return given | {"folder": str(folder.absolute()), "fingerprint": fingerprint}

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.seed is None) == (self.folder is None):
            raise ValueError("give either a seed or a folder")
        return self


def _fingerprint_of(folder: Path) -> str:
    digest = hashlib.sha256()
    for name in (SETTINGS_FILE, WEIGHTS_FILE):
        try:
            digest.update((folder / name).read_bytes())
        except OSError as error:
            raise ValueError(
                f"{folder / name}: cannot read this adapter: {error.strerror}"
            ) from None
    return digest.hexdigest()
