"""CPU packages and their memory, through Linux's powercap files."""

from __future__ import annotations

from pathlib import Path

from mlflow_bench.probes.cards.card import Unavailable
from mlflow_bench.probes.energy.source import Source

POWERCAP = Path("/sys/class/powercap")
_MAX_W_PER_ZONE = 1000.0


def open_source() -> Source:
    """All packages and their DRAM as one source. The zones `core`, `uncore` and `psys` overlap them."""
    try:
        # AMD's processors appear under this name too. `intel-rapl-mmio` is a second view of a package.
        kinds = {
            folder: (folder / "name").read_text().strip().partition("-")[0]
            for folder in sorted(POWERCAP.glob("intel-rapl:*"))
        }
        kinds = {folder: kind for folder, kind in kinds.items() if kind in ("package", "dram")}
        zones = [_Zone(folder) for folder in kinds]
    except PermissionError:
        raise Unavailable(
            f"only root may read RAPL; allow it with: sudo chmod a+r {POWERCAP}/intel-rapl:*/energy_uj"
        ) from None
    except (OSError, ValueError) as error:
        raise Unavailable(f"RAPL cannot be read ({error})") from None
    if "package" not in kinds.values():
        raise Unavailable(
            "this host shows no RAPL counters, as is usual in virtual machines and containers; "
            "on a Linux PC or server, try: sudo modprobe intel_rapl_msr"
        )
    method = "package+dram" if "dram" in kinds.values() else "package"
    return Source("rapl", method, lambda: sum(zone.read_j() for zone in zones), _MAX_W_PER_ZONE * len(zones))


class _Zone:
    """Each zone's counter wraps by itself, at most every few minutes."""

    def __init__(self, folder: Path) -> None:
        self._counter = folder / "energy_uj"
        self._range_uj = int((folder / "max_energy_range_uj").read_text())
        self._last_uj = int(self._counter.read_text())
        self._total_uj = 0

    def read_j(self) -> float:
        now_uj = int(self._counter.read_text())
        self._total_uj += now_uj - self._last_uj + (self._range_uj if now_uj < self._last_uj else 0)
        self._last_uj = now_uj
        return self._total_uj / 1e6
