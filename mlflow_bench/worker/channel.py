"""A worker's two lines to the runner. Neither is stdout, so a workload may print anything.

Events are appended to a file: that never blocks, wakes nobody, and survives a crash.
Questions that need an answer go over a socket.
"""

from __future__ import annotations

import json
import os
import socket
from typing import Any

STEP_PREFIX = b'{"event":"step",'


def encode(message: dict[str, Any]) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


class Channel:
    def __init__(self, folder: str, rank: int, stamp: dict[str, Any]) -> None:
        self._stamp = {**stamp, "rank": rank}
        self._events = os.open(f"{folder}/events-{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(f"{folder}/control")
        self._answers = self._socket.makefile("rb")
        self._socket.sendall(encode({"ask": "hello", "rank": rank, "pid": os.getpid()}))

    def emit(self, event: str, /, **fields: Any) -> None:
        line = encode({"event": event, **self._stamp, **fields})
        while line:
            line = line[os.write(self._events, line) :]

    def ask(self, question: str, /, **fields: Any) -> dict[str, Any]:
        """Block until the runner answers."""
        self._socket.sendall(encode({"ask": question, **fields}))
        line = self._answers.readline()
        if not line:
            os._exit(1)  # The runner is gone, so nobody would read what we measure.
        answer: dict[str, Any] = json.loads(line)
        return answer

    def close(self) -> None:
        os.close(self._events)
        self._answers.close()
        self._socket.close()
