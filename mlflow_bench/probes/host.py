"""The machine: what it is, and how much memory it has left."""

import getpass
import platform
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from mlflow_bench.worker.rss import MIB

# The limit, the use, and the line of memory.stat with what can be reclaimed: cgroup v2, then v1.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def facts() -> dict[str, str]:
    found = {
        "host": socket.gethostname(),
        "os": platform.platform(),
        "cpu": _cpu_name(),
        "cpu_count": str(psutil.cpu_count()),
        "memory_gib": f"{psutil.virtual_memory().total / 2**30:.0f}",
    }
    with suppress(KeyError, OSError):
        found["user"] = getpass.getuser()
    return found


def available_memory_mib() -> float:
    """What the host has free, or less where a container or a batch job has a limit."""
    available = psutil.virtual_memory().available
    own = ""
    with suppress(OSError, IndexError):
        own = Path("/proc/self/cgroup").read_text().split("0::/")[1].splitlines()[0]
    for root, limit, used, reclaimable in _CGROUPS:
        for group in (Path(own), *Path(own).parents):
            folder = Path(root, group)
            with suppress(OSError, ValueError, KeyError):
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                available = min(available, left + int(stat[reclaimable]))
    return available / MIB


def _cpu_name() -> str:
    with suppress(OSError, subprocess.SubprocessError, StopIteration):
        if sys.platform == "darwin":
            return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return platform.processor() or platform.machine()
