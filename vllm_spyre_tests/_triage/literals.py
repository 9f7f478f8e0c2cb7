"""Write the values of a script as Python, and collect the files that must lie beside it."""

import keyword
import math
import pprint
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_spyre_tests._base.files import cache_folder
from vllm_spyre_tests._records.images import Image
from vllm_spyre_tests._vllm.hooks import Constructor

_WIDTH = 100


@dataclass(frozen=True)
class _Expression:
    """`pprint` shows this as code. Whatever came from a user or a model is a literal inside it."""

    code: str

    def __repr__(self) -> str:
        return self.code


@dataclass
class Literals:
    """The values of one script, whose files go into the folder `name` beside it."""

    name: str
    folders: dict[str, str] = field(default_factory=dict)
    """Each name maps to the path of a generated folder, which is to be copied."""
    images: dict[Image, str] = field(default_factory=dict)
    """Each image maps to the name of its file."""
    imports: set[tuple[str, str]] = field(default_factory=set)
    """The module and the name of each class that the values need."""

    def of(self, value: Any) -> Any:
        """Return `value` in a form whose `repr` makes it again in the script."""
        match value:
            case Mapping():
                return {key: self.of(inner) for key, inner in value.items()}
            case list() | tuple():
                return [self.of(inner) for inner in value]
            case Path() if value.is_relative_to(cache_folder("models").parent):
                self.folders[value.name] = str(value)
                return _Expression(f"str({self._beside(value.name)})")
            case Path():
                return str(value)
            case Image():
                file = self.images.setdefault(value, f"image-{len(self.images)}.png")
                return _Expression(f"data_url({self._beside(file)})")
            case Constructor():
                self.imports.add((value.module, value.name))
                given = [repr(self.of(inner)) for inner in value.arguments]
                for key, inner in self.of(value.keywords).items():
                    is_a_name = key.isidentifier() and not keyword.iskeyword(key)
                    given.append(f"{key}={inner!r}" if is_a_name else f"**{ {key: inner}!r}")
                return _Expression(f"{value.name}({', '.join(given)})")
            case float() if not math.isfinite(value):
                return _Expression(f"float({str(value)!r})")
        return value

    def _beside(self, file: str) -> str:
        return f"HERE / {f'{self.name}/{file}'!r}"

    @staticmethod
    def after(value: Any, start: str) -> str:
        """Return `start`, and then `value` as code whose later lines are aligned with its first."""
        text = pprint.pformat(value, width=_WIDTH - len(start), compact=True, sort_dicts=False)
        return start + text.replace("\n", "\n" + " " * len(start))
