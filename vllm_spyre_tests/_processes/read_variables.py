"""Note which environment variables a launcher reads as it imports vLLM and the plugin.

An engine that is forked from the launcher can have another value for any variable that was not read.
Only Python's reads are seen, so this holds for a plugin's switches, and not for a C library's.
"""

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from multiprocessing.connection import Connection
from unittest import mock

MAIN = f"{__name__}:main"
_names: set[str] = set()


@contextlib.contextmanager
def noted() -> Iterator[None]:
    """Note each variable that is looked up by name within the context."""
    environment = type(os.environ)
    read, iterate = environment.__getitem__, environment.__iter__
    being_copied = deque[str]()  # A copy of the whole environment reads each variable in turn.

    def iterating(self: "os._Environ[str]") -> Iterator[str]:
        being_copied.clear()
        being_copied.extend(iterate(self))
        return iterate(self)

    def reading(self: "os._Environ[str]", name: str) -> str:
        if being_copied and being_copied[0] == name:
            being_copied.popleft()
        else:
            being_copied.clear()
            _names.add(name)
        return read(self, name)

    with mock.patch.multiple(environment, __getitem__=reading, __iter__=iterating):
        yield


def main(connection: Connection) -> None:
    """Send the names that the launcher had noted when it forked this process."""
    connection.send(_names)
