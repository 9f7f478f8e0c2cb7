"""Reference answers on disk: bounded, written atomically, and ignored when damaged."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from vllm_spyre_tests._data.files import write_atomically

_SHELVES = 64


class Cache:
    """Entries are spread over shelves, each with its share of the limit. The least used go first."""

    def __init__(self, folder: Path, limit: int = 256 * 2**20) -> None:
        self._folder = folder
        self._share = limit // _SHELVES
        self._room: dict[Path, int] = {}
        """The bytes that may go on each shelf before it is looked over again."""

    def get(self, question: Any) -> Any:
        """The stored answer, or None."""
        path = self._path(question)
        with contextlib.suppress(OSError, ValueError):
            checksum, _, body = path.read_text(encoding="ascii").partition("\n")
            if checksum == _digest(path.name + body):
                with contextlib.suppress(OSError):
                    path.touch()
                return json.loads(body)
        return None

    def put(self, question: Any, answer: Any) -> None:
        path, body = self._path(question), json.dumps(answer)
        with contextlib.suppress(OSError):
            write_atomically(path, f"{_digest(path.name + body)}\n{body}")
            self._room[path.parent] = self._room.get(path.parent, 0) - path.stat().st_size
            if self._room[path.parent] < 0:
                self._make_room(path.parent)

    def _make_room(self, shelf: Path) -> None:
        """For many entries at once: listing the shelf for each would be quadratic."""
        self._room[shelf] = spare = self._share // 8
        used = 0
        entries = [(entry.stat(), entry) for entry in shelf.iterdir()]
        for stat, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime_ns):
            used += stat.st_size
            if used > self._share - spare:
                entry.unlink()

    def _path(self, question: Any) -> Path:
        key = _digest(json.dumps(question, sort_keys=True))
        return self._folder / f"{int(key, 16) % _SHELVES:02x}" / key


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
