"""Saying why a worker ended, and which rank is to blame."""

import os
import re
import shutil
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mlflow_bench.errors import NO_ROOM
from mlflow_bench.programs import cause_of, describe_status, last_lines
from mlflow_bench.record.events import Cause, Exit, TrialEnd, TrialStatus

_NO_ROOM = re.compile(rf"(?:{'|'.join(map(os.strerror, NO_ROOM))}|SIGXFSZ)(?:: '(?P<file>[^']+)')?")
_SHARED_MEMORY = re.compile(r"/dev/shm|/torch_\d|shared memory|inotify", re.IGNORECASE)
_LEAST_FREE_BYTES = 2**16
_TORCHRUN_FAILURE = re.compile(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)")
_WAITING_FOR_OTHERS = re.compile(r"torch/(distributed|autograd|nn/parallel|cuda)/|mlflow_bench/worker/")


@dataclass(frozen=True)
class Ending:
    """`first_hand` is false where a rank may only have lost the rank that really failed."""

    status: TrialStatus
    reason: str | None = None
    cause: Cause | None = None
    first_hand: bool = True

    def event(self, trial: int = 0) -> TrialEnd:
        cause = (self.cause or "error") if self.status == "failed" else None
        return TrialEnd(self.status, self.reason, time.time(), cause, trial=trial)


def of_exit(
    code: int | None, exits: dict[int, Exit], closed: list[int], ranks: range, world_size: int, output: str
) -> Ending:
    """`exits` are the ranks' last words, and `closed` is the order in which they left."""

    def who(rank: int) -> str:
        return f"rank {rank}" if world_size > 1 else "the worker"

    reported = _TORCHRUN_FAILURE.search(output) if world_size > 1 else None
    codes = {ranks[int(reported[2])]: int(reported[1])} if reported else {0: code} if world_size == 1 else {}
    if skipped := [each for each in exits.values() if each.status == "skipped"]:
        return Ending("skipped", skipped[0].reason)
    failed = sorted((each for each in exits.values() if each.status == "failed"), key=lambda each: each.at)
    silent = [rank for rank in (*closed[:1], *codes) if rank not in exits]
    if silent and not (failed and codes.get(silent[0]) == -signal.SIGTERM):
        return _died(who(silent[0]), codes.get(silent[0]), output)
    if failed:
        prefix = f"rank {failed[0].rank}: " if world_size > 1 else ""
        return Ending("failed", f"{prefix}{failed[0].reason}", failed[0].cause, first_hand=False)
    if missing := [rank for rank in ranks if rank not in exits]:
        return _died(who(missing[0]), code, output)
    return Ending("finished")


def of_hang(
    timeout_s: float, passes: dict[int, int], stacks: dict[int, str], stopped: set[int], world_size: int
) -> Ending:
    """A hung rank makes the others wait too. It is the one that is stopped, behind, or not inside a collective."""
    limit = f"no progress for {timeout_s:g} s (raise timeout if it is only slow)"
    if world_size == 1:
        frame = _innermost(stacks.get(0, ""))
        return Ending("failed", f"timeout: {limit}" + (f"; it was at {frame}" if frame else ""), "timeout")
    behind = {rank for rank, count in passes.items() if count < max(passes.values())}
    elsewhere = {rank for rank in passes if not _WAITING_FOR_OTHERS.search(_innermost(stacks.get(rank, "")))}
    suspects = stopped or (behind & elsewhere) or behind or elsewhere
    names = ", ".join(f"rank {rank}" for rank in sorted(suspects or passes))
    return Ending("failed", f"timeout: {names} hung, with {limit}", "timeout", first_hand=bool(suspects))


def full_disk(said: str, places: Sequence[Path]) -> str | None:
    """Name the disk whose lack of room failed a trial, if one did. `places` are where a trial writes."""
    for place in places:
        with suppress(OSError):
            usage = shutil.disk_usage(place)
            if usage.used and usage.free < _LEAST_FREE_BYTES and os.access(place, os.W_OK):
                return str(place)
    # Shared memory gives the same error, and how much of it is needed depends on the variant.
    if not (found := _NO_ROOM.search(said)) or _SHARED_MEMORY.search(said):
        return None
    return found["file"] or f"{' or '.join(map(str, places))}, or wherever the workload writes ({found[0]})"


def _innermost(stack: str) -> str:
    """The main thread's innermost frame. That thread is dumped last."""
    main = re.split(r"(?m)^(?:Current thread|Thread) 0x", stack)[-1]
    frame = re.search(r'File "(.*)", line (\d+)', main)
    return f"{frame[1]}, line {frame[2]}" if frame else ""


def _died(who: str, code: int | None, output: str) -> Ending:
    if code is None:
        return Ending("failed", f"{who} died without a word", "error")
    said = last_lines(output, 1) if code >= 0 else ""
    return Ending("failed", f"{who} {describe_status(code)}: {said}".removesuffix(": "), cause_of(said, code))
