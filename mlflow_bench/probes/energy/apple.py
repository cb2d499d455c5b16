"""Apple silicon's own account of its energy, through `zeus-apple-silicon`. It needs no root."""

from __future__ import annotations

import platform
import sys
from importlib import import_module

from mlflow_bench.probes.cards.card import Unavailable
from mlflow_bench.probes.energy.source import Source

_PARTS = {"cpu_total_mj": "cpu", "gpu_mj": "gpu", "gpu_sram_mj": "gpu_sram", "dram_mj": "dram"}
_MAX_W = 1000.0


def open_source() -> Source:
    try:
        monitor = import_module("zeus_apple_silicon").AppleEnergyMonitor()
        first = monitor.get_cumulative_energy()
    except ModuleNotFoundError:
        if sys.platform == "darwin" and platform.machine() == "arm64":
            raise Unavailable("its library is missing; pip install zeus-apple-silicon") from None
        raise Unavailable("this host is not Apple silicon") from None
    except Exception as error:
        raise Unavailable(f"macOS gave no energy report ({error})") from None
    fields = [field for field in _PARTS if getattr(first, field, None) is not None]
    if not {"cpu_total_mj", "gpu_mj"} <= set(fields):
        raise Unavailable("this chip's CPU or GPU energy is not reported; try a newer zeus-apple-silicon")

    def read_j() -> float:
        report = monitor.get_cumulative_energy()
        values = [getattr(report, field) for field in fields]
        if None in values:
            raise Unavailable(f"{fields[values.index(None)]} is no longer reported")
        return sum(values) / 1000

    return Source("apple", "+".join(_PARTS[field] for field in fields), read_j, _MAX_W)
