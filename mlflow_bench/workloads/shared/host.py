"""The host's memory, as a worker with only the standard library can read it."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path


def free_host_bytes(root: Path = Path("/")) -> int:
    """What the system can give, within the limits of a container or a Slurm job."""
    free = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        lines = (root / "proc/meminfo").read_text().splitlines()
        free += [int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable:")]
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                own = Path(group.lstrip("/"))
                for folder in (own, *own.parents):
                    with suppress(OSError, ValueError):
                        free.append(int((root / "sys/fs/cgroup" / controllers / folder / name).read_text()))
    return min(free)
