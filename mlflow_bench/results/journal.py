"""The journal: one JSON event a line, appended to a local file before anything else is done with it."""

import fcntl
import json
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mlflow_bench.errors import NO_ROOM, DiskFull, Refusal
from mlflow_bench.record.events import SCHEMA, STEP_PREFIX, Event, Header, StepTimed, as_record, encode, from_record
from mlflow_bench.redaction import redact_all


class Busy(Refusal):
    """Another process has the journal open."""


def lock(file: int, path: Path) -> None:
    """Until the file is closed."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Busy(f"the benchmark {path.parent.name} is still running, or being synced; wait for that") from None
    except OSError:
        pass  # Some cluster file systems have no locks.


class Journal:
    """Only one process has a journal open, so one that can be opened is of no running benchmark."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o644)
        except OSError as error:
            raise self._unwritable(error) from None
        try:
            lock(self._file, path)
        except Busy:
            os.close(self._file)
            raise
        self._drop_torn_line()

    def append(self, event: Event) -> None:
        record = as_record(event)
        # A step holds only numbers, and redacting would cost more than all the rest of it.
        self.append_lines(encode(record if isinstance(event, StepTimed) else redact_all(record)))

    def append_lines(self, lines: bytes) -> None:
        """Whole events, already encoded, that hold no text of the user's."""
        try:
            while lines:
                lines = lines[os.write(self._file, lines) :]
        except OSError as error:
            raise self._unwritable(error) from None

    def sync(self) -> None:
        """Survive a loss of power too. It is slow, so it belongs between rounds."""
        try:
            os.fsync(self._file)
        except OSError as error:
            raise self._unwritable(error) from None

    def close(self) -> None:
        with suppress(OSError):  # A forked child shares the lock, and would keep it.
            fcntl.flock(self._file, fcntl.LOCK_UN)
        os.close(self._file)

    def _drop_torn_line(self) -> None:
        if size := os.fstat(self._file).st_size:
            with mmap.mmap(self._file, size, access=mmap.ACCESS_READ) as content:
                whole = content.rfind(b"\n") + 1
            if whole < size:
                os.ftruncate(self._file, whole)

    def _unwritable(self, error: OSError) -> Refusal:
        if error.errno in NO_ROOM:
            return DiskFull(self._path)
        fix = "set MLFLOW_BENCH_HOME to a writable folder"
        return Refusal(f"cannot write the journal {self._path}: {error.strerror}; {fix}")


def read_journal(path: Path, *, steps: bool = True, start: int = 0) -> Iterator[Event]:
    """From the byte `start` on. A last line that a kill tore is left out."""
    with path.open("rb") as file:
        file.seek(start)
        for number, line in enumerate(file, 1):
            if not steps and line.startswith(STEP_PREFIX):
                continue
            try:
                event = _decode(line, path) if line.strip() else None
            except (ValueError, TypeError, KeyError):
                if not line.endswith(b"\n"):
                    return
                raise Refusal(f"{path}, line {number}: the journal is damaged; restore it from a copy") from None
            if event is not None:
                yield event


def read_header(path: Path) -> Header | None:
    """A journal's first event, or None if the file is no journal."""
    try:
        with path.open("rb") as file:
            is_journal = b'{"event":"benchmark"' in file.read(32)
    except OSError:
        return None
    if not is_journal:
        return None
    header = next(read_journal(path), None)
    if not isinstance(header, Header):
        raise Refusal(f"{path} is truncated within its first line, so it holds no measurement; run the benchmark again")
    return header


def _decode(line: bytes, path: Path) -> Event | None:
    record = json.loads(line)
    if record["event"] == Header.kind and record["schema"] > SCHEMA:
        raise Refusal(
            f"{path} has the newer schema {record['schema']}, and this version reads {SCHEMA}; upgrade mlflow-bench"
        )
    return from_record(record)
