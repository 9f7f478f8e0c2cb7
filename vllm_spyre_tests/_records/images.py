"""An image in a request, which is generated from a seed or given as a file's bytes."""

import base64
import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, PositiveInt, ValidationInfo, model_validator

from vllm_spyre_tests._base.record import Record

if TYPE_CHECKING:
    import PIL.Image

MARK = "<image>"
"""This text marks where an image goes in a message."""
_MAX_BYTES, _MAX_PIXELS = 4 * 2**20, 2048 * 2048
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_CELL_PIXELS = 6
"""A generated image is made of coloured squares with this side."""


class Image(Record):
    """An image in a request. Give `seed`, `width` and `height` to generate one, or use `from_file`."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    """The kit draws the image's pixels from this seed."""
    width: PositiveInt | None = None
    """The width of a generated image, in pixels."""
    height: PositiveInt | None = None
    """The height of a generated image, in pixels."""
    data: str | None = Field(default=None, repr=False)
    """The bytes of an image file, in base64. A scenario file may give a path as `file` instead."""

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        """Read a PNG, JPEG, WebP, GIF or BMP file."""
        return cls(data=_read(str(path), Path()))

    @model_validator(mode="before")
    @classmethod
    def _read_file_into_data(cls, given: Any, info: ValidationInfo) -> Any:
        if not (isinstance(given, dict) and "file" in given and info.context):
            return given
        others = {key: value for key, value in given.items() if key != "file"}
        return others | {"data": _read(str(given["file"]), info.context["folder"])}

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.compact().keys() not in ({"seed", "width", "height"}, {"data"}):
            raise ValueError("give either seed, width and height, or a file")
        if self.data is None:
            _check_size(self.width or 0, self.height or 0)
        else:
            self.pixels()
        return self

    def pixels(self) -> "PIL.Image.Image":
        """Return the image upright and in RGB, so vLLM and Hugging Face get the same pixels."""
        import numpy as np
        import PIL.Image
        import PIL.ImageOps

        if self.data is None:  # Noisy squares of colour. The squares survive any resizing.
            random, width, height = np.random.RandomState(self.seed), self.width, self.height
            assert width
            assert height
            cells = random.randint(
                0, 192, (height // _CELL_PIXELS + 1, width // _CELL_PIXELS + 1, 3)
            )
            colours = cells.repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1)[:height, :width]
            return PIL.Image.fromarray(
                (colours + random.randint(0, 64, colours.shape)).astype("u1")
            )
        content = base64.b64decode(self.data, validate=True)
        if len(content) > _MAX_BYTES:
            raise ValueError(f"an image file may be at most {_MAX_BYTES // 2**20} MiB")
        try:
            with PIL.Image.open(io.BytesIO(content), formats=_FORMATS) as image:
                _check_size(*image.size)
                upright = PIL.ImageOps.exif_transpose(image).convert("RGB")
        except (OSError, PIL.Image.DecompressionBombError):
            raise ValueError(f"this is no whole image in {', '.join(_FORMATS)}") from None
        upright.info.clear()
        return upright

    def data_url(self) -> str:
        """Return the image as a `data:` URL of a PNG, as a chat request carries it."""
        self.pixels().save(png := io.BytesIO(), "PNG")
        return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def _check_size(width: int, height: int) -> None:
    if width * height > _MAX_PIXELS:
        raise ValueError(f"an image may have at most {_MAX_PIXELS:,} pixels")


def _read(name: str, folder: Path) -> str:
    if re.match(r"\w+://", name):
        raise ValueError(f"{name} is a URL, and the kit fetches none. Save the image as a file")
    try:
        with (folder / name).open("rb") as file:
            # The extra byte lets `pixels` see that a file is too large.
            return base64.b64encode(file.read(_MAX_BYTES + 1)).decode()
    except OSError as error:
        raise ValueError(f"{folder / name}: cannot read this image: {error.strerror}") from None


def with_images(
    messages: Sequence[dict[str, str]],
    images: Sequence[Image],
    part_for: Callable[[Image], dict[str, Any]] = lambda _: {"type": "image"},
) -> list[dict[str, Any]]:
    """Return the messages with each content as a list of parts, and the next image at each mark."""
    waiting, parted = list(images), []
    for message in messages:
        parts = []
        for number, text in enumerate(message.get("content", "").split(MARK)):
            if number:
                parts.append(part_for(waiting.pop(0)))
            if text:
                parts.append({"type": "text", "text": text})
        parted.append({**message, "content": parts})
    return parted
