"""The kit checks that a model's files can be opened before it starts an engine.

The command `doctor` and every test run report Git LFS pointers, dangling links, missing shards, and
weights, indexes or tokenizers that do not open. A changed byte inside a tensor, and damage to
torch's old pickle format, show only when the model loads, if at all.
"""

import importlib.util
import json
import zipfile
from pathlib import Path

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.files import LFS_ADVICE, LFS_POINTER
from vllm_spyre_tests._models import contents

_checked: set[tuple[Path, int, int]] = set()
"""These files have opened. Each test asks for its model again, so they are remembered."""


def refuse_damaged(folder: Path, weights: bool) -> None:
    """Raise `UsageError` if a file does not open. Only the header of a weight file is read."""
    for path in _loaded_files(folder, weights):
        state = path, path.stat().st_size, path.stat().st_mtime_ns
        if state not in _checked and (problem := _problem(path)):
            raise UsageError(f"{path} {problem}")
        _checked.add(state)


def _loaded_files(folder: Path, weights: bool) -> list[Path]:
    """Return the files that an engine reads.

    A repository may also hold its tokenizer or its weights in a second format, which is left out.
    """
    paths = [*contents.defining_files(folder), *contents.processor_files(folder)]
    if (folder / "tokenizer.json").exists():
        paths = [  # without the likes of tokenizer.model and merges.txt
            path
            for path in paths
            if path.suffix == ".json" or path.parent != folder or "template" in path.name
        ]
    if weights:
        paths += contents.shards(folder) or contents.weight_files(folder)
    return paths


def _problem(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
        if start == LFS_POINTER:
            return LFS_ADVICE
        _open(path, start)
    except Exception as error:  # tokenizers raises no narrower type
        cause = str(error).partition("\n")[0][:200]
        return f"is cut short or damaged: {cause}. Delete it, and get it again"
    return None


def _open(path: Path, start: bytes) -> None:
    if path.name == "tokenizer.json":
        from tokenizers import Tokenizer

        Tokenizer.from_file(str(path))
    elif path.suffix == ".json":
        json.loads(path.read_bytes())
    elif path.suffix == ".safetensors":
        from safetensors import safe_open

        with safe_open(path, "numpy"):
            pass
    elif path.suffix == ".bin" and not start.startswith(b"\x80"):  # torch's old format is a pickle
        zipfile.ZipFile(path).close()
    elif (
        path.suffix == ".model" and importlib.util.find_spec("sentencepiece") and start[:1] == b"\n"
    ):  # a SentencePiece model is a protobuf, whose first tag is the byte 0x0A
        importlib.import_module("sentencepiece").SentencePieceProcessor(model_file=str(path))
    elif not start and path.suffix != ".py":
        raise ValueError("it is empty")
