"""Putting a trial's steps on record. A worker and a tracked loop share this, and differ in who sets the pace."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from mlflow_bench.record.events import Event, MemoryPeaks, StepTimed
from mlflow_bench.record.metrics import Metrics
from mlflow_bench.worker import devices
from mlflow_bench.worker.memory import Peaks
from mlflow_bench.worker.step import Step


class Loop(ABC):
    """Attributes:
    emit: Puts an event of this trial and rank on record.
    done: The steps that have ended, with warm-up.
    fetches: Steps get their batches from a loader.
    only_children: This process is a client, so its own memory and CPU time are left out.
    metrics: What the logged values mean.
    """

    def __init__(self, emit: Callable[[Event], None], warmup: int, steps: int) -> None:
        self.emit = emit
        self.device = devices.Device()
        self.peaks = Peaks()
        self.done = 0
        self.fetches = False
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
