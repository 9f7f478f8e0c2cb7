"""What a feature, such as LoRA, can change in the reference, which is Hugging Face's model.

`_features/base.py` has the overview.
"""

import contextlib
from pathlib import Path
from typing import Any

from vllm_spyre_tests._records.requests import Request


class ReferenceHooks:
    """The hooks that the reference calls, in its own process."""

    def in_reference(
        self, request: Request, model: Any, folder: Path
    ) -> contextlib.AbstractContextManager[None]:
        """Apply what the request changes in the weights, such as an adapter, until the exit."""
        return contextlib.nullcontext()
