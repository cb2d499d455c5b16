"""Ends a benchmark's processes, even if the runner is killed outright.

Every worker has a mark, which its descendants inherit. The guardian is a process that waits for its standard input to
close, which happens when the runner dies. It then ends what is marked, and removes the temporary folders.
"""

import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from mlflow_bench.record.worker_jobs import MARK, MARK_LIMIT, mark_number
from mlflow_bench.temporary import sweep, usual_parent

GRACE_S = 10.0
# On macOS, psutil raises SystemError for some processes that it may not read.
_UNREADABLE = (psutil.Error, OSError, SystemError)


def new_mark(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex}"


def marked(prefix: str) -> set[psutil.Process]:
    """Find the living processes of a trial's mark, or of a whole benchmark's."""
    found, digits = set(), f"{mark_number(prefix):x}"
    for process in psutil.process_iter():
        with suppress(*_UNREADABLE):
            has_limit = sys.platform == "linux" and f"{process.rlimit(MARK_LIMIT)[0]:x}".startswith(digits)
            if has_limit or process.environ().get(MARK, "").startswith(prefix):
                found |= {process, *process.children(recursive=True)}
    return set(filter(_is_alive, found))


def ask_to_end(processes: Iterable[psutil.Process], number: int = signal.SIGTERM, grace_s: float = GRACE_S) -> None:
    """Give them a moment to clean up: a server frees its shared memory, and `docker run` stops its container."""
    processes = list(processes)
    for process in processes:
        with suppress(*_UNREADABLE):
            process.send_signal(number)
            process.resume()  # Lockstep may have paused it.
    deadline_s = time.monotonic() + grace_s
    while any(map(_is_alive, processes)) and time.monotonic() < deadline_s:
        time.sleep(0.01)


def end_marked(prefix: str) -> None:
    """Kill them again and again, since a process may fork while it is being ended."""
    deadline = time.monotonic() + 10
    while (processes := marked(prefix)) and time.monotonic() < deadline:
        for process in processes:
            with suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) == process.pid:
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
        time.sleep(0.01)


@contextmanager
def guarding(prefix: str) -> Iterator[None]:
    # The package need not be installed.
    code = f"import sys; sys.path.insert(0, sys.argv[1]); from {__name__} import guard; guard(*sys.argv[2:])"
    command = [sys.executable, "-P", "-c", code, str(Path(__file__).parents[2]), prefix, usual_parent()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True):
        yield


def guard(prefix: str, temporary: str) -> None:
    sys.stdin.read()
    ask_to_end(marked(prefix))
    end_marked(prefix)
    sweep(temporary)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(*_UNREADABLE):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False
