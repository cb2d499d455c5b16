"""This process's place among a trial's ranks, and the little that they do together."""

from __future__ import annotations

import os
import sys
from typing import Any


def _group() -> Any:
    """`torch.distributed`, if the workload has several ranks in a process group."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 else None


def from_environment(world_size: int) -> tuple[int, int]:
    """The global and the local rank. Variables of an outer launcher mean nothing to a single process."""
    return (int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])) if world_size > 1 else (0, 0)


def barrier() -> None:
    if dist := _group():
        dist.barrier()


def largest(value: float) -> float:
    """The largest of the ranks' values, so that they all decide alike."""
    dist = _group()
    if dist is None:
        return value
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return max(values)


def leave() -> None:
    if dist := _group():
        dist.barrier()
        dist.destroy_process_group()
