"""Putting a trial's steps on record, and sustaining a stretch of work for long enough for an energy sensor.

A worker and a tracked loop share this, and differ in who sets the pace.
"""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from mlflow_bench.errors import Refusal
from mlflow_bench.record.events import EnergyWindow, Event, MemoryPeaks, StepTimed
from mlflow_bench.record.metrics import Metrics
from mlflow_bench.worker import devices, ranks
from mlflow_bench.worker.memory import Peaks
from mlflow_bench.worker.step import Step

# A sensor cannot tell timed work from the rest of a window, so the rest must be small.
MIN_TIMED_SHARE = 0.95


class Loop(ABC):
    """Attributes:
    emit: Puts an event of this trial and rank on record.
    done: The steps that have ended, with warm-up.
    only_children: This process is a client, so its own memory and CPU time are left out.
    metrics: What the logged values mean.
    """

    def __init__(self, emit: Callable[[Event], None], warmup: int, steps: int) -> None:
        self.emit = emit
        self.device = devices.Device()
        self.peaks = Peaks()
        self.done = 0
        self.only_children = False
        self.metrics = Metrics()
        self._warmup = warmup
        self._steps = steps
        self._pinned = False
        self._searching = True
        self._open: Step | None = None

    @abstractmethod
    def more(self) -> bool:
        """Whether another step is wanted."""

    @abstractmethod
    def begin(self) -> Step:
        """The next step, with its clock started."""

    @abstractmethod
    def ended(self, step: Step, record: dict[str, Any]) -> None:
        """A step calls this once its clock has stopped."""

    @abstractmethod
    def take_back(self, step: Step) -> None:
        """Forget a step that was begun only to find that the data had ended."""

    @abstractmethod
    def repeat(self, label: str, work: Callable[[], object], minus: str | None) -> None:
        """As `Trial.repeat`."""

    def extend_warmup(self, steps: int) -> int:
        """As `Trial.extend_warmup`. It returns how many steps were added."""
        if self.done > self._warmup:
            raise Refusal("the warm-up cannot be extended once a step has been measured")
        steps = round(ranks.largest(steps))
        self._warmup += steps
        if steps and self._open:
            self._open.phase = "warmup"
        return steps

    def pin(self, device: devices.Device) -> None:
        self.device, self._pinned, self._searching = device, True, False

    def synchronize(self) -> None:
        # A workload that chose its own device may first touch it inside its first step.
        if self._searching:
            self.device = devices.detect()
        self.device.synchronize()

    def _settle_device(self) -> None:
        """Before a step, so that no earlier work is charged to it."""
        if not self._pinned:
            self.device = devices.detect()
        self.device.synchronize()

    def _device_fields(self) -> dict[str, Any]:
        device = self.device
        return {"device": device.name, "accelerators": device.identify(), "memory_source": device.memory_source}

    def _emit_step(self, step: Step, record: dict[str, Any]) -> None:
        if self.only_children:
            record["cpu_s"] = 0.0
        self.emit(StepTimed(step.index - self._warmup, round(1000 * time.time()) / 1000, **record))

    def _emit_memory(self, device_fields: dict[str, Any]) -> None:
        peaks = Peaks() if self.only_children else self.peaks
        self.emit(MemoryPeaks(peaks.overall_mib, peaks.stages_mib, warmup_mib=peaks.warmup_mib, **device_fields))


class Window:
    """Counts passes from now on. Its clock is the system-wide one that the runner samples by."""

    def __init__(self, label: str, minus: str | None = None) -> None:
        self._label = label
        self._minus = minus
        self._start_s = self._end_s = time.monotonic()
        self.count = 0
        self._timed_s = 0.0
        self._tokens = 0.0
        self._planned = 1

    def add(self, timed_s: float, tokens: float = 0.0) -> None:
        self._end_s = time.monotonic()
        self.count += 1
        self._timed_s += timed_s
        # Overlapping work was under way before its first step was begun.
        self._start_s = min(self._start_s, self._end_s - self._timed_s)
        self._tokens += tokens

    @property
    def length_s(self) -> float:
        return self._end_s - self._start_s

    @property
    def timed_share(self) -> float:
        return self._timed_s / self.length_s

    def wants_more(self, length_s: float) -> bool:
        """Ranks must make the same number of passes, so they agree on a count, and seldom."""
        if self.count >= self._planned:
            missing = math.ceil((length_s - self.length_s) * self.count / self.length_s)
            self._planned += max(0, int(ranks.largest(missing)))
        return self.count < self._planned

    def event(self) -> EnergyWindow:
        return EnergyWindow(
            self._label, self._minus, self._start_s, self._end_s, self.count, self._timed_s, self._tokens
        )


def sustain(window: Window, work: Callable[[], object], length_s: float) -> None:
    while window.wants_more(length_s):
        start_s = time.monotonic()
        work()
        window.add(time.monotonic() - start_s)
