"""Turning Ctrl-C, SIGTERM and the death of `mlflow run` into one orderly stop."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_INSIST_AFTER_S = 2.0


class Interrupted(Exception):
    pass


class Stop:
    """A signal only sets a flag, so it never tears a write. `mlflow run` sends two for one Ctrl-C."""

    def __init__(self) -> None:
        self._asked_at_s: float | None = None
        # SIGTERM to `mlflow run` does not reach us: we only lose our parent.
        self._parent = int(os.environ.pop("MLFLOW_BENCH_PARENT", 0))

    @property
    def asked(self) -> bool:
        return self._asked_at_s is not None or self._parent not in (0, os.getppid())

    def check(self) -> None:
        if self.asked:
            raise Interrupted

    @contextmanager
    def listening(self) -> Iterator["Stop"]:
        ours = threading.current_thread() is threading.main_thread()
        # Under nohup, SIGHUP is ignored, and must stay so.
        heard = [n for n in _SIGNALS if ours and (n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN)]
        earlier = {number: signal.signal(number, self._handle) for number in heard}
        try:
            yield self
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._asked_at_s is None:
            self._asked_at_s = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._asked_at_s > _INSIST_AFTER_S:
            raise KeyboardInterrupt
