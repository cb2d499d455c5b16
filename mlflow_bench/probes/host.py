"""The machine: what it is, and how much memory it has left."""

import getpass
import os
import platform
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from mlflow_bench.worker.host_memory import MIB, free_host_bytes

# On macOS, psutil also raises the last two: where the system's structures are newer than it, or access is denied.
PSUTIL_FAILURES = (psutil.Error, OSError, RuntimeError, SystemError)


def facts() -> dict[str, str]:
    found = {
        "host": socket.gethostname(),
        "os": platform.platform(),
        "cpu": cpu_name(),
        "cpu_count": str(psutil.cpu_count()),
        "memory_gib": f"{memory_bytes() / 2**30:.0f}",
    }
    with suppress(KeyError, OSError):
        found["user"] = getpass.getuser()
    return found


def memory_bytes() -> int:
    try:
        return psutil.virtual_memory().total
    except PSUTIL_FAILURES:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_memory_mib() -> float | None:
    """What the host has free, or less where a container or a batch job has a limit. None if it cannot be read."""
    try:
        return min(psutil.virtual_memory().available, free_host_bytes()) / MIB
    except PSUTIL_FAILURES:
        return None


def cpu_name() -> str:
    with suppress(OSError, subprocess.SubprocessError, StopIteration):
        if sys.platform == "darwin":
            return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return platform.processor() or platform.machine()
