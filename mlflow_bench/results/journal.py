"""The journal: one JSON event a line, appended to a local file before anything else is done with it."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlflow_bench.errors import Refusal
from mlflow_bench.redaction import redact_all
from mlflow_bench.worker.channel import encode

SCHEMA = 1


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        except OSError as error:
            raise self._unwritable(error) from None

    def append(self, event: str, **fields: Any) -> None:
        self.append_lines(encode({"event": event, **redact_all(fields)}))

    def append_lines(self, lines: bytes) -> None:
        """Whole events, already encoded, that hold no text of the user's."""
        try:
            while lines:
                lines = lines[os.write(self._file, lines) :]
        except OSError as error:
            raise self._unwritable(error) from None

    def sync(self) -> None:
        """Survive a loss of power too. It is slow, so it belongs between rounds."""
        os.fsync(self._file)

    def close(self) -> None:
        os.close(self._file)

    def _unwritable(self, error: OSError) -> Refusal:
        return Refusal(
            f"cannot write the journal {self._path}: {error.strerror}; "
            "free some space, or set MLFLOW_BENCH_HOME to a writable folder on local disk"
        )


def read_journal(path: Path) -> Iterator[dict[str, Any]]:
    """A last line that a kill tore is left out."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                event = json.loads(line) if line.strip() else None
            except ValueError:
                if not line.endswith(b"\n"):
                    return
                raise Refusal(f"{path}, line {number}: the journal is damaged; restore it from a copy") from None
            if event is not None:
                yield event


def read_header(path: Path) -> dict[str, Any] | None:
    """A journal's first event, or None if the file is no journal."""
    try:
        with path.open("rb") as file:
            is_journal = b'{"event":"benchmark"' in file.read(32)
    except OSError:
        return None
    if not is_journal:
        return None
    header = next(read_journal(path), None)
    if header is None:
        raise Refusal(f"{path} is truncated within its first line, so it holds no measurement; run the benchmark again")
    if header["schema"] > SCHEMA:
        raise Refusal(
            f"{path} has the newer schema {header['schema']}, and this version reads {SCHEMA}; upgrade mlflow-bench"
        )
    return header
