"""Peak memory over the measured steps, in the warm-up, and within single stages."""

from __future__ import annotations

from mlflow_bench.worker.devices import Device
from mlflow_bench.worker.host_memory import ResidentPeak, lifetime_peak_mib


class Peaks:
    """A stage resets the same counters that hold the overall peak, so each reading is kept first."""

    def __init__(self) -> None:
        self._resident = ResidentPeak()
        self.overall_mib: dict[str, float] = {}
        self.stages_mib: dict[str, float] = {}
        self.warmup_mib: dict[str, float] = {}
        self._children_mib: float | None = None

    def end_warmup(self, device: Device) -> None:
        self.read(device)
        self.warmup_mib = self.overall_mib

    def start(self, device: Device) -> None:
        """Forget all that came before."""
        self.overall_mib, self.stages_mib, self._children_mib = {}, {}, None
        self.reset(device)

    def add_child(self, peak_mib: float) -> None:
        """From now on `rss` is the largest of the children's peaks, and this process's own is `launcher`."""
        self._children_mib = max(peak_mib, self._children_mib or 0.0)

    def begin_stage(self, device: Device) -> None:
        self.read(device)
        self.reset(device)

    def end_stage(self, device: Device, name: str) -> None:
        peak = self.read(device).get("rss" if device.memory_source == "rss" else "allocated")
        if peak is not None:
            self.stages_mib[name] = max(peak, self.stages_mib.get(name, peak))

    def read(self, device: Device) -> dict[str, float]:
        """The peaks since the last reset."""
        peaks = device.peaks_mib()
        resident = self._resident.read_mib()
        if self._children_mib is not None:
            peaks["launcher"] = resident or lifetime_peak_mib()
            # The kernel's mark for a child starts at its parent's, and so says nothing about a smaller program.
            resident = self._children_mib if self._children_mib > peaks["launcher"] + 1 else None
        if resident is not None:
            peaks["rss"] = resident
        for kind, peak in peaks.items():
            self.overall_mib[kind] = max(peak, self.overall_mib.get(kind, peak))
        return peaks

    def reset(self, device: Device) -> None:
        """Forget what rose since the last reading."""
        device.reset_peak()
        self._resident.reset()
