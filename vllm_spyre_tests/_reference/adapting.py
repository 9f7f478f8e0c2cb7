"""A model with a LoRA adapter, as PEFT applies it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_spyre_tests._data.adapters import Adapter
from vllm_spyre_tests._data.errors import UsageError
from vllm_spyre_tests._models import adapters


@contextlib.contextmanager
def adapted(model: Any, folder: Path, adapter: Adapter | None) -> Iterator[None]:
    """The model itself has the adapter for this long. `folder` is the model's."""
    if adapter is None:
        yield
        return
    try:
        from peft import PeftModel
    except ImportError as error:
        raise UsageError(
            f"LoRA adapters are judged by PEFT: {error}. Install vllm-spyre-tests[lora]"
        ) from None
    wrapper = PeftModel.from_pretrained(model, adapters.folder_of(adapter, folder))
    try:
        yield
    finally:
        wrapper.unload()
