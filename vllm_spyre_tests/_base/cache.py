"""A disk cache of answers that are slow to compute. If it is damaged, busy or full, a run is only
slower.
"""

import contextlib
import functools
import hashlib
import json
import shutil
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diskcache

from vllm_spyre_tests._base.files import cache_folder

_CACHE_ERRORS = (OSError, ValueError, zlib.error, sqlite3.OperationalError, diskcache.Timeout)


class Cache:
    """Answers are stored as compressed JSON, whose checksum shows any damage."""

    def __init__(self, folder: Path, limit: int = 256 * 2**20) -> None:
        self._folder = folder
        self._store: Any = None
        with self._ignoring_cache_errors():
            self._store = diskcache.Cache(
                str(folder),
                timeout=1,
                disk=diskcache.JSONDisk,
                size_limit=limit,
                sqlite_mmap_size=0,
            )

    def get(self, question: Any) -> Any:
        """Return the stored answer, or None."""
        with self._ignoring_cache_errors():
            return None if self._store is None else self._store.get(_key(question))
        return None

    def put(self, question: Any, answer: Any) -> None:
        with self._ignoring_cache_errors():
            if self._store is not None:
                self._store.set(_key(question), answer)

    @contextlib.contextmanager
    def _ignoring_cache_errors(self) -> Iterator[None]:
        try:
            yield
        except _CACHE_ERRORS:
            pass
        except sqlite3.DatabaseError:  # the index is damaged, so the next run starts a new one
            self._store = None
            shutil.rmtree(self._folder, ignore_errors=True)


@functools.cache
def shared_cache() -> Cache:
    return Cache(cache_folder("answers"))


def _key(question: Any) -> str:
    return hashlib.sha256(json.dumps(question, sort_keys=True).encode()).hexdigest()
