"""What stands in for a worker's channel where there is no runner: events go straight to a journal."""

from pathlib import Path
from typing import Any

from mlflow_bench.inline.guard import Guard
from mlflow_bench.results.journal import Journal
from mlflow_bench.worker.channel import Channel, encode


class JournalChannel(Channel):
    """It never raises. Before `open` and after `close`, events are dropped.

    Attributes:
        probes: The monitor's last event, held back since those of one host's ranks become one.
    """

    def __init__(self, guard: Guard, rank: int) -> None:
        self._guard = guard
        self._stamp = {"trial": 0, "rank": rank}
        self._journal: Journal | None = None
        self.probes: dict[str, Any] | None = None

    def open(self, path: Path) -> None:
        self._journal = Journal(path)

    def emit(self, event: str, /, **fields: Any) -> None:
        self.append(event, **self._stamp, **fields)

    def append(self, event: str, **fields: Any) -> None:
        """An event as it is given, with no stamp."""
        if event == "probes":
            self.probes = fields
        else:
            self.write(event, **fields)

    def write(self, event: str, **fields: Any) -> None:
        try:
            if self._journal and event == "step":
                self._journal.append_lines(encode({"event": event, **fields}))
            elif self._journal:
                self._journal.append(event, **fields)
        except Exception as error:
            # Another write would bury a torn line in the middle of the journal.
            self.close()
            self._guard.fail(error)

    def close(self) -> None:
        journal, self._journal = self._journal, None
        if journal:
            with self._guard:
                journal.close()
