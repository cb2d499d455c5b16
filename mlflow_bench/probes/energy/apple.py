"""Apple silicon's own account of its energy, through `zeus-apple-silicon`. It needs no root."""

from __future__ import annotations

import platform
import sys
from importlib import import_module
from importlib.util import find_spec

from mlflow_bench.probes import host
from mlflow_bench.probes.cards.card import Unavailable
from mlflow_bench.probes.energy.source import Rails, Source
from mlflow_bench.probes.isolation import Isolated

_MODULE = "zeus_apple_silicon"
_FIELDS = {"cpu": "cpu_total_mj", "gpu": "gpu_mj", "gpu_sram": "gpu_sram_mj", "dram": "dram_mj"}
_MAX_W = 1000.0


class Report:
    """It lives in a process of its own: where macOS has no energy report, the library crashes."""

    def __init__(self) -> None:
        self._monitor = import_module(_MODULE).AppleEnergyMonitor()

    def rails_j(self) -> dict[str, float]:
        report = self._monitor.get_cumulative_energy()
        return {rail: mj / 1000 for rail, field in _FIELDS.items() if (mj := getattr(report, field, None)) is not None}


def open_source() -> Source:
    if not find_spec(_MODULE):
        if sys.platform != "darwin" or platform.machine() != "arm64":
            raise Unavailable("this host is not Apple silicon")
        if sys.version_info >= (3, 14):
            raise Unavailable("zeus-apple-silicon has no wheel for this Python; use Python 3.11 to 3.13")
        raise Unavailable("its library is missing; pip install zeus-apple-silicon")
    try:
        report = Isolated("zeus-apple-silicon", Report)
        rails = list(report.call("rails_j"))
    except Unavailable as error:
        raise Unavailable(f"macOS gave no energy report, as is usual in a virtual machine ({error})") from None
    if "gpu" not in rails:
        raise Unavailable("this chip's GPU energy is not reported; try a newer zeus-apple-silicon")

    def read_rails_j() -> dict[str, float]:
        found = report.call("rails_j")
        if missing := [rail for rail in rails if rail not in found]:
            raise Unavailable(f"the {missing[0]} rail is no longer reported")
        return {rail: found[rail] for rail in rails}

    # A GPU that is not in use is switched off, and then its counters stand still.
    parts = Rails(read_rails_j, may_rest=frozenset({"gpu", "gpu_sram"}), of_the_gpu=frozenset({"gpu"}))
    source = Source("apple", "+".join(rails), lambda: sum(read_rails_j().values()), _MAX_W, rails=parts)
    if "cpu" not in rails:
        return source.gpu_alone("this chip's CPU energy is not reported; try a newer zeus-apple-silicon")
    if "Ultra" in host.cpu_name():
        return source.gpu_alone("zeus-apple-silicon reports the CPU energy of only one of an Ultra chip's two dies")
    return source
