"""Peak memory over the measured steps, and within single stages."""

from __future__ import annotations

from mlflow_bench.worker.devices import Device
from mlflow_bench.worker.rss import ResidentPeak


class Peaks:
    """A stage resets the same counters that hold the overall peak, so each reading is kept first."""

    def __init__(self) -> None:
        self._resident = ResidentPeak()
        self.overall_mib: dict[str, float] = {}
        self.stages_mib: dict[str, float] = {}

    def start(self, device: Device) -> None:
        """Forget set-up and warm-up."""
        self.overall_mib, self.stages_mib = {}, {}
        self.reset(device)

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
        if (resident := self._resident.read_mib()) is not None:
            peaks["rss"] = resident
        for kind, peak in peaks.items():
            self.overall_mib[kind] = max(peak, self.overall_mib.get(kind, peak))
        return peaks

    def reset(self, device: Device) -> None:
        """Forget what rose since the last reading."""
        device.reset_peak()
        self._resident.reset()
