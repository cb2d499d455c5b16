"""What is said of a program that has ended: its exit status, the ends of its output, and why it failed.

The runner and the workers share this, so it uses only the standard library.
"""

from __future__ import annotations

import os
import re
import signal
from typing import IO

from mlflow_bench.errors import Refusal
from mlflow_bench.record.events import Cause

_LAST_BYTES = 4096
_LAST_LINES = 5
_LAST_CHARACTERS = 800
# A terminal's commands: a sequence with parameters, one with text such as a window's title, and any control character.
_ESCAPES = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?"
    r"|\x1b[ -/]*[0-~]|[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)
_SIGNAL_HINTS = {"SIGKILL": ", most likely because the machine ran out of memory", "SIGSEGV": " (segmentation fault)"}
# Other programs give no type for it. This is how torch, MLX, CUDA's libraries, C++ and the system say it.
_OUT_OF_MEMORY = re.compile(
    r"out ?of ?memory|(can't|cannot) allocate memory|(not enough|insufficient) memory|malloc\]|_ALLOC_FAILED|bad_alloc",
    re.IGNORECASE,
)


class ProgramError(Refusal):
    """A program that a workload ran has failed. The message ends with the last lines of its `output`.

    With a `status`, as `subprocess` gives it, `what` names the program. Without one, it says what went wrong.
    """

    def __init__(self, what: str, output: IO[bytes] | None, status: int | None = None) -> None:
        said = last_lines(output) if output else ""
        super().__init__(describe_failure(what, status, said) if output else what)
        self.cause = cause_of(said, status)


def cause_of(said: str, status: int | None = None) -> Cause:
    """Tell why another program failed, from its own words and its exit status."""
    return "memory" if status == -signal.SIGKILL or _OUT_OF_MEMORY.search(said) else "error"


def describe_failure(what: str, status: int | None, said: str) -> str:
    ending = what if status is None else f"{what} {describe_status(status)}"
    return f"{ending}. Its output ended with: {said}" if said else f"{ending}. It printed nothing"


def describe_status(status: int) -> str:
    """Word an exit status. A negative one is a signal, as in `subprocess`."""
    if status >= 0:
        return f"exited with status {status}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    return f"was killed by {name}{_SIGNAL_HINTS.get(name, '')}"


def read_ends(output: IO[bytes], head_bytes: int, tail_bytes: int) -> str:
    """Read the beginning and the end of a log, or all of a short one. The file's position does not move."""
    file = output.fileno()
    size = os.fstat(file).st_size
    left_out = size - head_bytes - tail_bytes
    if left_out <= 0:
        data = os.pread(file, size, 0)
    else:
        # Whole words only, so that no secret is cut into a piece that would not be recognised.
        head = os.pread(file, head_bytes, 0).rsplit(None, 1)[:1]
        tail = os.pread(file, tail_bytes, size - tail_bytes).split(None, 1)[-1:]
        gap = f"\n[about {left_out:,} bytes left out]\n" if head else ""
        data = b"".join([*head, gap.encode(), *tail])
    return data.decode(errors="replace")


def without_escapes(text: str) -> str:
    return _ESCAPES.sub("", text)


def last_lines(output: IO[bytes] | str, count: int = _LAST_LINES) -> str:
    """Join the last lines of a log into one. Of a progress bar, only its last state is kept."""
    text = output if isinstance(output, str) else read_ends(output, 0, _LAST_BYTES)
    lines = [line.rstrip().rpartition("\r")[2].strip() for line in without_escapes(text).split("\n")]
    joined = " | ".join([line for line in lines if line][-count:])
    return joined if len(joined) <= _LAST_CHARACTERS else joined[-_LAST_CHARACTERS:].split(None, 1)[-1]
