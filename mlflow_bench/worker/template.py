"""A process that has imported a workload's framework and done nothing else. Workers are forked from it. Linux only."""

from __future__ import annotations

import ctypes
import importlib
import mmap
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from mlflow_bench.garbage import collected_afterwards
from mlflow_bench.record.worker_jobs import PrepareJob, TemplateJob, read_job
from mlflow_bench.worker.channel import Channel
from mlflow_bench.worker.checkout import of_modules

# pyarrow starts it, and transformers imports pyarrow. It only returns freed memory; a fork does that by itself.
_DISPENSABLE_THREAD = "jemalloc_bg_thd"
_POPULATE_READ, _POPULATE_WRITE = 22, 23  # Of madvise, since Linux 5.14.
_ENTRY_BYTES = 8
# By the top byte of a page's entry in pagemap: present, anonymous and ours alone; present and anything else.
# The second takes in the kernel's page of zeros, which costs nothing until it is written to.
_KINDS = re.compile(rb"(\x81+)|[\x80\x82-\xff]+")

Stretch = tuple[int, int, int]


def serve(folder: str) -> str:
    """Fork at each of the runner's requests. It returns only in a fork, with that worker's folder."""
    job = read_job(Path(folder))
    assert isinstance(job, TemplateJob)
    channel = Channel(folder, 0)
    ours = _descriptors()
    # The workload's own file waits for the fork: what it makes at its top must be each trial's own.
    sys.path[:0] = job.path
    with collected_afterwards():
        for module in job.modules:
            importlib.import_module(module)
    try:
        obstacle = _obstacle(ours)
        stretches = _resident_pages()
    except ChildProcessError:
        obstacle, stretches = "the calling program ignores SIGCHLD", []
    except OSError as error:
        obstacle, stretches = f"{error.filename} cannot be read", []
    if not obstacle and not _claim_pages(stretches[:10]):
        obstacle = "forking needs Linux 5.14 or newer"
    request = channel.ask("ready", obstacle=obstacle, files=_files())
    while pid := _fork_orphan(request["variable"], request["mark"]):
        request = channel.ask("forked", pid=pid)

    channel.close()
    output = os.open(f"{request['folder']}/output", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    if not isinstance(read_job(Path(request["folder"])), PrepareJob):  # Its time and memory are in no figure.
        _claim_pages(stretches)
    if random := sys.modules.get("numpy.random"):
        random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    return str(request["folder"])


def _files() -> list[str]:
    return [file for file in of_modules("__file__") if isinstance(file, str)]


def _descriptors() -> dict[str, str]:
    found = {}
    for number in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # That of the listing itself.
            found[number] = os.readlink(f"/proc/self/fd/{number}")
    return found


def _obstacle(ours: dict[str, str]) -> str | None:
    """What a fork would lose, or share with the others. A GPU's driver, once started, is all of these."""
    if opened := [name for number, name in _descriptors().items() if number not in ours]:
        return f"its imports keep {opened[0]} open"
    with open("/proc/self/maps", "rb") as maps:
        if any(line.split()[1] in (b"rw-s", b"rwxs") for line in maps):
            return "its imports map shared memory"
    # A thread pool that is made for forking, as OpenBLAS's is, stops at the first fork, and starts again when needed.
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    threads = [(each / "comm").read_text().strip() for each in Path("/proc/self/task").iterdir()]
    if sum(name != _DISPENSABLE_THREAD for name in threads) > 1:
        return "its imports start a thread"
    with suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
        return "its imports start a process"
    return None


def _fork_orphan(variable: str, mark: str) -> int:
    """As `os.fork`, but the fork leads a session of its own and has lost its parent, so that the runner adopts it."""
    reader, writer = os.pipe()
    if between := os.fork():
        os.close(writer)
        with open(reader) as file:
            pid = int(file.read())
        os.waitpid(between, 0)
        return pid
    if os.fork():
        os._exit(0)
    os.setsid()
    _overwrite(variable, mark)
    os.write(writer, b"%d" % os.getpid())
    os.close(writer)
    os.close(reader)
    return 0


def _overwrite(variable: str, value: str) -> None:
    """Other processes see only the environment that a process started with, so that is changed in place."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    assert len(value) == len(os.environ[variable])
    ctypes.memmove(getenv(variable.encode()), value.encode(), len(value))
    os.environ[variable] = value


def _resident_pages() -> list[Stretch]:
    """The address, length and advice for each stretch of this process's resident pages."""
    stretches = []
    with open("/proc/self/maps", "rb") as maps, open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for line in maps.readlines():
            addresses, access = line.split()[:2]
            if access.startswith(b"r") and b"[v" not in line:
                first, end = (int(each, 16) // mmap.PAGESIZE for each in addresses.split(b"-"))
                entries = os.pread(pagemap.fileno(), (end - first) * _ENTRY_BYTES, first * _ENTRY_BYTES)
                for found in _KINDS.finditer(entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES]):
                    advice = _POPULATE_WRITE if found[1] and b"w" in access else _POPULATE_READ
                    stretches.append(((first + found.start()) * mmap.PAGESIZE, len(found[0]) * mmap.PAGESIZE, advice))
    return stretches


def _claim_pages(stretches: list[Stretch]) -> bool:
    """Give a fork the resident memory of a process that started from scratch. False if the kernel cannot.

    A fork leaves out the pages of libraries, so its resident size reads low. It shares all others with its parent, and
    pays for a copy at its first write to each, which may fall in a timed step.
    """
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    # One that has been freed since it was listed fails, and is not missed.
    return 0 in [madvise(*each) for each in stretches]
