"""Keeping our errors out of the user's loop."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType

from mlflow_bench.errors import Refusal
from mlflow_bench.record.events import Annotation, Event, RankEvent
from mlflow_bench.redaction import redact
from mlflow_bench.results.journal import Journal

_MOST_WARNINGS = 20


def say(text: str) -> None:
    """Not through `warnings`, whose filters may turn a warning into an exception."""
    with suppress(Exception):
        print(f"mlflow-bench: {redact(text)}", file=sys.stderr, flush=True)


def explain(error: BaseException) -> str:
    text = str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}".removesuffix(": ")
    return text[:2000]


class Guard:
    """A reusable `with` block that turns an exception into one warning.

    A Refusal costs only what was refused. After any other error no figure can be trusted, so `fault` is set,
    and nothing more is measured.
    """

    def __init__(self) -> None:
        self.fault: str | None = None
        self.record: Callable[[str], None] = lambda message: None
        self._said: set[str] = set()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        if isinstance(error, Refusal):
            self.warn(str(error))
        else:
            self.fail(error)
        return True

    def fail(self, error: Exception) -> None:
        if self.fault is None:
            self.fault = f"measuring stopped: {explain(error)}"
            say(f"warning: {self.fault}. Your loop goes on")

    def warn(self, message: str) -> None:
        # A message may quote a value that is new in every step, so only its beginning tells it from others.
        subject = message.partition(", not ")[0]
        if subject not in self._said and len(self._said) < _MOST_WARNINGS:
            self._said.add(subject)
            say(f"warning: {message}")
            self.record(message)


class GuardedWriter:
    """It never raises. Before `open` and after `close`, events are dropped."""

    def __init__(self, guard: Guard, rank: int) -> None:
        self._guard = guard
        self._rank = rank
        self._journal: Journal | None = None

    def open(self, path: Path) -> None:
        self._journal = Journal(path)

    def emit(self, event: Event) -> None:
        """As from this rank of the one trial, whose number is 0."""
        if isinstance(event, Annotation) or (self._rank and isinstance(event, RankEvent)):
            event = replace(event, trial=0, rank=self._rank)
        self.append(event)

    def append(self, event: Event) -> None:
        try:
            if self._journal:
                self._journal.append(event)
        except Exception as error:
            # Another write would bury a torn line in the middle of the journal.
            self.close()
            self._guard.fail(error)

    def close(self) -> None:
        journal, self._journal = self._journal, None
        if journal:
            with self._guard:
                journal.close()
