"""Temporary folders that do not outlive their process, even if it is killed outright.

A folder is locked while its process lives. One whose lock is free is abandoned, and any later process removes it.
"""

import fcntl
import os
import shutil
import socket
import tempfile
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from mlflow_bench.errors import DiskFull

# For a folder that holds a socket, whose whole path has room for about 100 bytes.
SHORT_PARENT = "/tmp"


class TemporaryFolder:
    """As a context manager it gives its path."""

    def __init__(self, parent: str | None = None) -> None:
        parent = parent or usual_parent()
        _sweep_once(usual_parent())
        while True:  # Another process's sweep may come between making and locking.
            self.path = Path(tempfile.mkdtemp(prefix=_prefix(), dir=parent))
            with suppress(FileNotFoundError):
                self._lock: int | None = os.open(self.path, os.O_RDONLY)
                with suppress(OSError):  # Some cluster file systems have no locks. Nothing is swept there.
                    fcntl.flock(self._lock, fcntl.LOCK_EX)
                if self.path.exists():
                    return
                os.close(self._lock)

    def close(self) -> None:
        if self._lock is not None:
            shutil.rmtree(self.path, ignore_errors=True)
            os.close(self._lock)
            self._lock = None

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *error: object) -> None:
        self.close()


def usual_parent() -> str:
    try:
        return tempfile.gettempdir()
    except FileNotFoundError:  # It has tried to write to each place that it knows.
        raise DiskFull(os.environ.get("TMPDIR") or SHORT_PARENT) from None


def sweep(parent: str | None = None) -> None:
    """Remove this user's abandoned folders."""
    for each in {parent or usual_parent(), SHORT_PARENT}:
        for path in Path(each).glob(f"{_prefix()}*"):
            with suppress(OSError):
                lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if os.fstat(lock).st_uid == os.getuid():
                        shutil.rmtree(path, ignore_errors=True)
                finally:
                    os.close(lock)


_sweep_once = cache(sweep)


def _prefix() -> str:
    """It names the host: on a shared disk, another host's locks may not be seen."""
    return f"mlbench-{zlib.crc32(socket.gethostname().encode()):08x}"
