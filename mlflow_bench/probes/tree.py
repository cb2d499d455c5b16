"""Memory and CPU time of a process and its descendants."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from mlflow_bench.probes.host import PSUTIL_FAILURES
from mlflow_bench.worker.host_memory import MIB, footprint_bytes

_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
_FORKED_WITHOUT_EXEC = 0x40  # Among the flags in /proc/PID/stat.
_HOUSEKEEPERS = ("resource_tracker", "_inductor/compile_worker")


@dataclass(frozen=True)
class TreeReading:
    pids: frozenset[int]
    rss_mib: float
    cpu_s: float
    children_cpu_s: float


@dataclass(frozen=True)
class _Size:
    """In bytes. Only Linux gives a process's proportional share of the pages that it shares."""

    resident: int = 0
    private: int = 0
    proportional: int = 0


def descendants(pid: int) -> list[psutil.Process]:
    """psutil reads every process of the host for this, during a timed step. Linux can list a thread's children."""
    found: list[psutil.Process] = []
    if not _LISTS_CHILDREN:
        with suppress(*PSUTIL_FAILURES):
            found = psutil.Process(pid).children(recursive=True)
        return found
    for child in _children(pid):
        with suppress(*PSUTIL_FAILURES):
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
    """Less those that `multiprocessing` and torch.compile keep for themselves."""
    found = []
    for process in descendants(pid):
        with suppress(*PSUTIL_FAILURES):
            command = " ".join(process.cmdline())
            if process.status() != psutil.STATUS_ZOMBIE and not any(each in command for each in _HOUSEKEEPERS):
                found.append(process)
    return found


def read_tree(pid: int) -> TreeReading | None:
    """None once the process is gone."""
    try:
        root = psutil.Process(pid)
        resident, times = _resident(root), root.cpu_times()
    except PSUTIL_FAILURES:
        return None
    if not resident:
        return None
    children = descendants(pid)
    children_cpu_s = times.children_user + times.children_system + _cpu_s(children)
    return TreeReading(
        pids=frozenset({pid, *(child.pid for child in children)}),
        rss_mib=_tree_bytes(root, resident, children) / MIB,
        cpu_s=times.user + times.system + children_cpu_s,
        children_cpu_s=children_cpu_s,
    )


def detached_from(pid: int, processes: Collection[psutil.Process]) -> list[int]:
    """Find, among the processes that a worker has started, the tops of the trees that are no longer below it."""
    tops, known = [], {pid, *(each.pid for each in processes)}
    for process in processes:
        with suppress(*PSUTIL_FAILURES):
            if process.ppid() not in known and pid not in (
                process.pid,
                *(each.pid for each in descendants(process.pid)),
            ):
                tops.append(process.pid)
    return tops


def read_children(pid: int, detached: Iterable[int] = ()) -> TreeReading | None:
    """The trees below a process and those that have left it, without that process. None if there are none."""
    tops = list(detached)
    for child in descendants(pid):
        with suppress(*PSUTIL_FAILURES):
            tops += [child.pid] if child.ppid() == pid else []
    if not (trees := [tree for each in tops if (tree := read_tree(each))]):
        return None
    cpu_s = sum(tree.cpu_s for tree in trees)
    pids = frozenset(each for tree in trees for each in tree.pids)
    return TreeReading(pids, sum(tree.rss_mib for tree in trees), cpu_s, children_cpu_s=cpu_s)


def _cpu_s(processes: Iterable[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(*PSUTIL_FAILURES):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def _tree_bytes(root: psutil.Process, resident: int, children: list[psutil.Process]) -> int:
    """The larger of two sums, neither of which counts a page twice.

    The root's pages plus each child's private ones miss what only children share, as the forks of a server do.
    Everybody's proportional shares miss the part of the libraries that other programs use too.
    """
    sizes = {child: _size(child) for child in children if not _borrows_memory(child)}
    if not sizes:
        return resident
    proportional = _size(root).proportional + sum(each.proportional for each in sizes.values())
    # A process that ended meanwhile has left its share to those that were read after it.
    if any(_resident(child) < size.resident - MIB for child, size in sizes.items()):
        proportional = 0
    return max(resident + sum(each.private for each in sizes.values()), proportional)


def _size(process: psutil.Process) -> _Size:
    with suppress(*PSUTIL_FAILURES):
        try:
            memory = process.memory_full_info()
        except psutil.AccessDenied:
            resident = _resident(process)
            return _Size(resident, private=resident)
        return _Size(memory.rss, max(memory.uss, footprint_bytes(process.pid)), getattr(memory, "pss", 0))
    return _Size()


def _resident(process: psutil.Process) -> int:
    with suppress(*PSUTIL_FAILURES):
        return max(int(process.memory_info().rss), footprint_bytes(process.pid))
    return 0


def _borrows_memory(process: psutil.Process) -> bool:
    """Between vfork and exec, a child shows its parent's pages as its own. A real fork maps fewer of the libraries."""
    try:
        with open(f"/proc/{process.pid}/stat", "rb") as file:
            _, parent, *_, flags = file.read().rpartition(b")")[2].split()[:7]
        if not int(flags) & _FORKED_WITHOUT_EXEC:
            return False
        own, parents = process.memory_info(), psutil.Process(int(parent)).memory_info()
    except (OSError, ValueError, psutil.Error):
        return False
    return bool(own.shared == parents.shared and abs(own.rss - parents.rss) < MIB)
