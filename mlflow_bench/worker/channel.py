"""The two lines between a worker and the runner. Neither is stdout, so a workload may print anything.

Events are appended to a file: that never blocks, wakes nobody, and survives a crash.
Questions that need an answer go over a socket. `Channel` is the worker's end, and `Link` the runner's.
"""

from __future__ import annotations

import json
import os
import selectors
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlflow_bench.errors import NO_ROOM
from mlflow_bench.record.events import Event, as_record, encode
from mlflow_bench.record.worker_jobs import Job, write_job
from mlflow_bench.temporary import SHORT_PARENT, TemporaryFolder, usual_parent

BOOT = str(Path(__file__).with_name("boot.py"))
LOST = {"lost": True}
_LONGEST_SOCKET_FOLDER = 68  # A socket's whole path has room for about 100 bytes.


class Peer:
    """The other end of a socket, with which JSON messages are exchanged, one a line."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._unread = bytearray()

    def send(self, /, **message: Any) -> None:
        with suppress(OSError):  # A lost peer shows at the next receive.
            self.socket.settimeout(None)
            self.socket.sendall(encode(message))

    def receive(self, timeout_s: float | None = None) -> dict[str, Any] | None:
        """Return the next message: None if none came in time, and `LOST` once the peer is gone."""
        try:
            self.socket.settimeout(timeout_s)
            while b"\n" not in self._unread:
                if not (data := self.socket.recv(1 << 16)):
                    return LOST
                self._unread += data
            line, _, self._unread = self._unread.partition(b"\n")
            return dict(json.loads(line))
        except (BlockingIOError, TimeoutError):
            return None
        except (OSError, ValueError, TypeError):
            return LOST


class Channel:
    def __init__(self, folder: str, rank: int, trial: int | None = None) -> None:
        self._stamp = {"rank": rank} if trial is None else {"trial": trial, "rank": rank}
        self._events = os.open(f"{folder}/events-{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._runner = Peer(socket.socket(socket.AF_UNIX))
        self._runner.socket.connect(f"{folder}/control")
        self._runner.send(rank=rank, pid=os.getpid())

    def emit(self, event: Event) -> None:
        line = encode(as_record(event) | self._stamp)
        try:
            while line:
                line = line[os.write(self._events, line) :]
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            self._runner.send(no_room=True)  # The socket is the only way left to say why we end.
            os._exit(1)

    def ask(self, question: str, /, **fields: Any) -> dict[str, Any]:
        """Block until the runner answers."""
        self._runner.send(ask=question, **fields)
        answer = self._runner.receive()
        if answer is None or answer is LOST:
            os._exit(1)  # The runner is gone, so nobody would read what we measure.
        return answer

    def close(self) -> None:
        os.close(self._events)
        self._runner.socket.close()


class Link:
    def __init__(self, job: Job) -> None:
        parent = None if len(os.fsencode(usual_parent())) < _LONGEST_SOCKET_FOLDER else SHORT_PARENT
        self._temporary = TemporaryFolder(parent)
        self.folder = self._temporary.path
        write_job(job, self.folder)
        self.pids: dict[int, int] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self.folder / "control"))
        self._listener.listen()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._ranks: dict[Peer, int | None] = {}
        self.questions: dict[int, dict[str, Any]] = {}
        self.closed: list[int] = []
        self.had_no_room = False

    def wait(self, timeout_s: float) -> None:
        """Sleep until a rank asks something or leaves. Unanswered questions are in `questions`, by rank."""
        for key, _ in self._selector.select(timeout_s):
            if key.fileobj is self._listener:
                peer = Peer(self._listener.accept()[0])
                self._ranks[peer] = None
                self._selector.register(peer.socket, selectors.EVENT_READ, peer)
            else:
                self._read(key.data)

    def answer(self, message: dict[str, Any]) -> None:
        """Give all ranks the same answer."""
        self.questions = {}
        for peer in self._ranks:
            peer.send(**message)

    def close(self) -> None:
        self._selector.close()
        for each in (self._listener, *(peer.socket for peer in self._ranks)):
            each.close()
        self._temporary.close()

    def _read(self, peer: Peer) -> None:
        while message := peer.receive(0):
            rank = self._ranks[peer]
            if message is LOST:
                self._selector.unregister(peer.socket)
                del self._ranks[peer]
                peer.socket.close()
                self.closed += [] if rank is None else [rank]
                return
            if rank is None:  # Its first message says who it is.
                self._ranks[peer] = message["rank"]
                self.pids[message["rank"]] = message["pid"]
            elif "no_room" in message:
                self.had_no_room = True
            else:
                self.questions[rank] = message
