"""What else the host was doing during a round."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from mlflow_bench.worker.rss import MIB

_SHORTEST_S = 1.0  # CPU times tick too coarsely to judge less.
_BUSY_SHARE = 0.15
_SWAPPED_MIB = 16


@dataclass(frozen=True)
class HostReading:
    at_s: float
    foreign_cpu_s: float
    swapped_out_mib: float
    on_battery: bool


def read_host() -> HostReading:
    """Take it while no worker is alive: a worker's CPU time becomes ours when it has been waited for."""
    host = psutil.cpu_times()._asdict()
    busy_s = sum(value for name, value in host.items() if name not in ("idle", "iowait", "guest", "guest_nice"))
    on_battery = False
    with suppress(AttributeError, OSError):
        battery = psutil.sensors_battery()
        on_battery = battery is not None and battery.power_plugged is False
    return HostReading(time.monotonic(), busy_s - sum(os.times()[:4]), psutil.swap_memory().sout / MIB, on_battery)


def disturbances(before: HostReading, after: HostReading, cpu_count: int) -> list[str]:
    found = []
    elapsed_s = after.at_s - before.at_s
    if elapsed_s >= _SHORTEST_S and after.foreign_cpu_s - before.foreign_cpu_s > _BUSY_SHARE * cpu_count * elapsed_s:
        found.append(f"the host was busy: other programs took over {_BUSY_SHARE:.0%} of its CPUs; stop them and rerun")
    if after.swapped_out_mib - before.swapped_out_mib > _SWAPPED_MIB:
        found.append("the host was swapping, which slows steps and hides memory; free memory or run a smaller case")
    if before.on_battery or after.on_battery:
        found.append("this machine ran on battery, which lowers its clocks; plug it in")
    return found
