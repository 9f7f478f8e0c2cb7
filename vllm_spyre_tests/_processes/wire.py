"""JSON messages, one per line, over a local socket."""

import json
import socket
import time
from typing import Any


class Wire:
    """One end of a connection."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._buffer = bytearray()

    def send(self, message: Any) -> None:
        self.connection.settimeout(None)
        self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, timeout: float | None = None) -> Any:
        """The next message. Raises `TimeoutError`, or `EOFError` once the other side is gone."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while (end := self._buffer.find(b"\n")) < 0:
            self.connection.settimeout(deadline and max(deadline - time.monotonic(), 1e-3))
            try:
                data = self.connection.recv(1 << 20)
            except ConnectionError:
                data = b""
            if not data:
                raise EOFError
            self._buffer += data
        line = self._buffer[:end]
        del self._buffer[: end + 1]
        return json.loads(line)

    def close(self) -> None:
        self.connection.close()
