"""Noticing what a pause does not stop.

Lockstep stops a waiting trial's processes, but not the disk, server or timer that they wait for. Such a wait passes
during the other variants' turns, and seems to cost nothing. It shows as idle time in steps that follow each other
without a pause. A thread or a child that works ahead into a queue can hide it even there, so it counts by being alive.
"""

from collections.abc import Iterable
from typing import Any

from mlflow_bench.probes.tree import working_descendants

WARNING = (
    "it waits, or works in the background. In lockstep, a disk, server or timer that it waits for looks free; "
    "if that is part of a step, use schedule=sequential"
)
_IDLE_SHARE = 0.05
_LEAST_IDLE_S = 0.001


class BackgroundWatch:
    """Attributes:
    working: Why lockstep would flatter this trial, if anything has shown that so far.
    """

    def __init__(self) -> None:
        self.working: str | None = None
        self._idle_s = self._watched_s = 0.0

    def look(self, pids: Iterable[int], question: dict[str, Any], *, for_waits: bool) -> None:
        """Call it while the worker waits for the answer to `question`."""
        self._idle_s += question["idle_s"]
        self._watched_s += question["watched_s"]
        if self.working:
            return
        has_turns_left = question["ask"] != "measured"
        if has_turns_left and question["threads"]:
            self.working = "a thread runs in the background"
        elif has_turns_left and any(map(working_descendants, pids)):
            self.working = "a child process runs in the background"
        elif for_waits and self._idle_s > max(_IDLE_SHARE * self._watched_s, _LEAST_IDLE_S):
            self.working = "a step waits for something that a pause does not stop"
