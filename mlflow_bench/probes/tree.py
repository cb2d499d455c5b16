"""Memory and CPU time of a process and its descendants."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from mlflow_bench.worker.rss import MIB

_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


@dataclass(frozen=True)
class TreeReading:
    pids: frozenset[int]
    rss_mib: float
    cpu_s: float
    children_cpu_s: float


def descendants(pid: int) -> list[psutil.Process]:
    """psutil reads every process of the host for this, during a timed step. Linux can list a thread's children."""
    found: list[psutil.Process] = []
    if not _LISTS_CHILDREN:
        with suppress(psutil.Error):
            found = psutil.Process(pid).children(recursive=True)
        return found
    for child in _children(pid):
        with suppress(psutil.Error):
            found += [psutil.Process(child), *descendants(child)]
    return found


def _children(pid: int) -> set[int]:
    found: set[int] = set()
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as file:
                found.update(map(int, file.read().split()))
    return found


def working_descendants(pid: int) -> list[psutil.Process]:
    """Less the one that `multiprocessing` starts only to clean up after it."""
    found = []
    for process in descendants(pid):
        with suppress(psutil.Error):
            if (words := process.cmdline()) and "resource_tracker" not in " ".join(words):
                found.append(process)
    return found


def read_tree(pid: int) -> TreeReading | None:
    """None once the process is gone. A descendant counts with its private pages, so none counts twice."""
    try:
        root = psutil.Process(pid)
        resident, times = root.memory_info().rss, root.cpu_times()
    except psutil.Error:
        return None
    if not resident:
        return None
    children = descendants(pid)
    children_cpu_s = times.children_user + times.children_system + _cpu_s(children)
    return TreeReading(
        pids=frozenset({pid, *(child.pid for child in children)}),
        rss_mib=(resident + sum(_private_bytes(child, resident) for child in children)) / MIB,
        cpu_s=times.user + times.system + children_cpu_s,
        children_cpu_s=children_cpu_s,
    )


def _cpu_s(processes: Iterable[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.Error):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def _private_bytes(process: psutil.Process, root_resident: int) -> int:
    with suppress(psutil.Error):
        try:
            memory = process.memory_full_info()
        except psutil.AccessDenied:
            return int(process.memory_info().rss)
        # Between vfork and exec a child shows its parent's pages as its own.
        if abs(memory.rss - root_resident) < MIB and memory.uss > memory.rss / 2:
            return 0
        return int(memory.uss)
    return 0
