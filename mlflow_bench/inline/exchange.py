"""Getting the ranks' events to rank 0.

They travel through torch's key-value store. A collective would hang whenever the ranks take different paths.
"""

import json
import os
import sys
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from mlflow_bench.inline.guard import Guard, explain

_CHUNK_BYTES = 2**22  # The store refuses a value of over 8 MiB.
_CALL_S = 10.0
_LATECOMER_S = 5.0
_POLL_S = 0.05
_tracked: Counter[str] = Counter()


@dataclass(frozen=True)
class Place:
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1


def find_place() -> Place:
    local_rank = int(os.environ.get("LOCAL_RANK") or 0)
    if dist := _process_group():
        return Place(dist.get_rank(), local_rank, dist.get_world_size())
    if "RANK" in os.environ and (world_size := int(os.environ.get("WORLD_SIZE") or 1)) > 1:
        return Place(int(os.environ["RANK"]), local_rank, world_size)
    return Place()


class Exchange:
    """The n-th block of one name on a rank belongs with the n-th on the others. Every wait has an end."""

    def __init__(self, name: str, place: Place, guard: Guard) -> None:
        _tracked[name] += 1
        self._prefix = f"mlflow-bench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}/{_tracked[name]}"
        self._place = place
        self._guard = guard
        self._store: Any = None

    def announce(self) -> None:
        """Tell rank 0 to expect this rank. Without torchrun it takes a process group, so it is tried again."""

        def work() -> None:
            if (store := _open_store()) is not None:
                store.set(self._key(self._place.rank, "here"), "1")
                self._store = store

        if self._store is None and self._place.world_size > 1:
            self._within(_CALL_S, work)

    def send(self, report: dict[str, Any]) -> None:
        def work() -> None:
            data, rank = zlib.compress(json.dumps(report).encode()), self._place.rank
            starts = range(0, len(data), _CHUNK_BYTES)
            for number, start in enumerate(starts):
                self._store.set(self._key(rank, number), data[start : start + _CHUNK_BYTES])
            # Unlike `set`, this returns only once the store has it, so the process may then end.
            self._store.add(self._key(rank, "chunks"), len(starts))

        if self._store is not None:
            self._within(_CALL_S, work)

    def collect(self, patience_s: float) -> list[dict[str, Any]]:
        """The reports of the other ranks that arrive in time."""
        reports = []

        def work() -> None:
            store, start_s = self._store, time.monotonic()
            awaited = set(range(1, self._place.world_size))
            while awaited and (waited_s := time.monotonic() - start_s) < patience_s:
                for rank in sorted(awaited):
                    if store.check([self._key(rank, "chunks")]):
                        count = int(store.get(self._key(rank, "chunks")))
                        data = b"".join(store.get(self._key(rank, number)) for number in range(count))
                        reports.append(json.loads(zlib.decompress(data)))
                        awaited.remove(rank)
                    elif waited_s > _LATECOMER_S and not store.check([self._key(rank, "here")]):
                        awaited.remove(rank)
                time.sleep(_POLL_S)

        if self._store is not None:
            self._within(patience_s + _CALL_S, work)
        return list(reports)

    def _key(self, rank: int, part: str | int) -> str:
        return f"{self._prefix}/{rank}/{part}"

    def _within(self, limit_s: float, work: Callable[[], None]) -> None:
        """A store whose host has frozen ignores its own time limit."""

        def attempt() -> None:
            try:
                work()
            except Exception as error:
                self._guard.warn(f"the other ranks cannot be reached: {explain(error).splitlines()[0]}")

        thread = threading.Thread(target=attempt, daemon=True)
        thread.start()
        thread.join(limit_s)


def _process_group() -> Any:
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def _open_store() -> Any:
    """torchrun's own outlives every rank, and is there before a process group and after it."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        from torch.distributed import TCPStore

        return TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=_CALL_S))
    dist = _process_group()
    return dist.distributed_c10d._get_default_store() if dist else None
