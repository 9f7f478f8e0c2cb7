"""What a feature can change in Hugging Face's model. `_features/base.py` has the overview."""

import contextlib
from pathlib import Path
from typing import Any

from vllm_spyre_tests._records.requests import Request


class ReferenceHooks:
    """The hooks that the reference calls, in its own process."""

    def in_reference(
        self, request: Request, model: Any, folder: Path
    ) -> contextlib.AbstractContextManager[None]:
        """Change the model by the request's `Trait.WEIGHTS` fields, and undo that on exit."""
        return contextlib.nullcontext()
