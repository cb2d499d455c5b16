"""This process's place among a trial's ranks, and the little that they do together."""

from __future__ import annotations

import itertools
import os
import sys
from typing import Any

_meetings = itertools.count()


def _group() -> Any:
    """`torch.distributed`, if the workload has several ranks in a process group."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 else None


def from_environment(world_size: int) -> tuple[int, int]:
    """The global and the local rank. Variables of an outer launcher mean nothing to a single process."""
    return (int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])) if world_size > 1 else (0, 0)


def barrier() -> None:
    largest(0.0)


def largest(value: float) -> float:
    """The largest of the ranks' values, so that they all decide alike.

    They meet in the group's key-value store. A collective would use the current card, which may be the same on all.
    """
    dist = _group()
    if dist is None:
        return value
    store, meeting, rank = dist.distributed_c10d._get_default_store(), next(_meetings), dist.get_rank()
    store.set(f"mlflow_bench/{meeting}/{rank}", repr(float(value)))
    values = store.multi_get([f"mlflow_bench/{meeting}/{each}" for each in range(dist.get_world_size())])
    store.delete_key(f"mlflow_bench/{meeting - 1}/{rank}")  # All have come here, so all have read it.
    return max(map(float, values))


def leave() -> None:
    if dist := _group():
        barrier()
        dist.destroy_process_group()
