"""What else the host was doing during a round."""

import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil

from mlflow_bench.probes.cards.card import attempt
from mlflow_bench.worker.host_memory import MIB

_SHORTEST_S = 1.0  # CPU times tick too coarsely to judge less.
_BUSY_SHARE = 0.15
_SWAPPED_MIB = 16


@dataclass(frozen=True)
class HostReading:
    """None is what could not be read. `thermal_pressure` is macOS's level: 0 is nominal, and above it clocks fall."""

    at_s: float
    foreign_cpu_s: float | None
    swapped_out_mib: float | None
    on_battery: bool | None
    thermal_pressure: int | None = None


def read_host() -> HostReading:
    """Take it while no worker is alive: a worker's CPU time becomes ours when it has been waited for."""
    return HostReading(
        time.monotonic(),
        attempt(_foreign_cpu_s),
        attempt(_swapped_out_mib),
        attempt(_on_battery),
        attempt(_thermal_pressure) if sys.platform == "darwin" else None,
    )


def disturbances(before: HostReading, after: HostReading, cpu_count: int) -> list[str]:
    found = []
    elapsed_s = after.at_s - before.at_s
    busy_s = _BUSY_SHARE * cpu_count * elapsed_s
    if elapsed_s >= _SHORTEST_S and _rose(before.foreign_cpu_s, after.foreign_cpu_s, busy_s):
        found.append(f"the host was busy: other programs took over {_BUSY_SHARE:.0%} of its CPUs; stop them and rerun")
    if _rose(before.swapped_out_mib, after.swapped_out_mib, _SWAPPED_MIB):
        found.append("the host was swapping, which slows steps and hides memory; free memory or run a smaller case")
    if before.on_battery or after.on_battery:
        found.append("this machine ran on battery, which lowers its clocks; plug it in")
    if before.thermal_pressure or after.thermal_pressure:
        found.append("macOS reported thermal pressure, which lowers the clocks; rest between trials, as cooldown=60")
    return found


def _rose(before: float | None, after: float | None, by: float) -> bool:
    return before is not None and after is not None and after - before > by


def _foreign_cpu_s() -> float:
    host = psutil.cpu_times()._asdict()
    busy_s = sum(value for name, value in host.items() if name not in ("idle", "iowait", "guest", "guest_nice"))
    return busy_s - sum(os.times()[:4])


def _swapped_out_mib() -> float | None:
    if sys.platform != "darwin":
        return psutil.swap_memory().sout / MIB
    # There, psutil gives the page-outs, which are writes to mapped files.
    report = subprocess.check_output(["vm_stat"], stderr=subprocess.DEVNULL, text=True, timeout=5)
    found = re.search(r"page size of (\d+) bytes.*^Swapouts: *(\d+)", report, re.DOTALL | re.MULTILINE)
    return int(found[1]) * int(found[2]) / MIB if found else None


def _on_battery() -> bool:
    battery = psutil.sensors_battery()
    return battery is not None and battery.power_plugged is False


def _thermal_pressure() -> int:
    """`pmset -g therm` reports nothing on Apple silicon."""
    command = ["notifyutil", "-g", "com.apple.system.thermalpressurelevel"]
    return int(subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=5).split()[-1])
