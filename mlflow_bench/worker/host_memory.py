"""The host's free memory and this process's peak, as a worker with only the standard library can read them."""

from __future__ import annotations

import ctypes
import functools
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

# By a cgroup's controller, which only version 1 names: its limit, its use, and the prefix of totals in memory.stat.
_CGROUPS = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
MIB = 2**20
# macOS's `struct rusage_info_v4`, as 64-bit words: its flavor, its length, and where two of its fields are.
_RUSAGE_V4, _RUSAGE_WORDS, _FOOTPRINT, _PEAK_FOOTPRINT = 4, 37, 9, 30


def free_host_bytes() -> int:
    """The memory that the system can still give, within the limits of a container or a Slurm job.

    Outside Linux it is all that the machine has.
    """
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *linux_bounds(Path("/"))])


def linux_bounds(root: Path) -> Iterator[int]:
    """The bytes left on the host, and under the limit of this process's cgroup and of each one above it."""
    with suppress(OSError):
        lines = (root / "proc/meminfo").read_text().splitlines()
        yield from (int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable:"))
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            own = Path(group.lstrip("/"))
            for each in (own, *own.parents) if controller in _CGROUPS else ():
                with suppress(OSError, ValueError):
                    yield _room(root / "sys/fs/cgroup" / controller / each, *_CGROUPS[controller])


def _room(folder: Path, limit: str, use: str, total: str) -> int:
    """Cached files count as free, as they do in MemAvailable."""
    room = int((folder / limit).read_text())
    with suppress(OSError, KeyError):
        stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        cached = int(stat[f"{total}inactive_file"]) + int(stat[f"{total}active_file"])
        room -= int((folder / use).read_text()) - cached
    return max(room, 0)


def lifetime_peak_mib() -> float:
    return max(peak_mib(resource.getrusage(resource.RUSAGE_SELF)), footprint_bytes(os.getpid(), peak=True) / MIB)


def footprint_bytes(pid: int, *, peak: bool = False) -> int:
    """What macOS charges to a process, now or at its highest. 0 elsewhere, and for a process that is gone.

    It has Metal's buffers, which the resident size lacks. It lacks mapped files, so callers take the larger of the two.
    """
    if (read := _proc_pid_rusage()) is None:
        return 0
    usage = (ctypes.c_uint64 * _RUSAGE_WORDS)()
    return 0 if read(pid, _RUSAGE_V4, usage) else usage[_PEAK_FOOTPRINT if peak else _FOOTPRINT]


@functools.cache
def _proc_pid_rusage() -> Any:
    return getattr(ctypes.CDLL(None), "proc_pid_rusage", None)


def peak_mib(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss / (MIB if sys.platform == "darwin" else 1024)


class ResidentPeak:
    """Exact on Linux, whose high-water mark can be reset.

    Elsewhere the mark is known only if it rose since the reset; the runner's samples cover the rest.
    """

    def __init__(self) -> None:
        self._exact = False
        self._floor_mib = 0.0

    def reset(self) -> None:
        try:
            with open("/proc/self/clear_refs", "w") as file:
                file.write("5")
            self._exact = True
        except OSError:
            self._floor_mib = lifetime_peak_mib()

    def read_mib(self) -> float | None:
        if self._exact:
            with open("/proc/self/status", "rb") as file:
                return next((int(line.split()[1]) / 1024 for line in file if line.startswith(b"VmHWM:")), None)
        peak = lifetime_peak_mib()
        return peak if peak > self._floor_mib else None
