"""What a torch `DataLoader` tells: the rows of its batches, and whether its workers have found their pace."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from statistics import median
from typing import Any

_MOST_QUEUES = 8  # The warm-up grows by no more steps than this many times the batches that are prefetched.
_LONG_WAIT_S = 0.05
_LARGE_SHARE = 0.05


def rows_of(torch: Any, iterator: Any, batch: Any) -> int | None:
    """None if the loader does not put the batch together. The last batch may be smaller."""
    size = getattr(iterator._index_sampler, "batch_size", None)
    if not isinstance(size, int) or size == 1:
        return None
    while not isinstance(batch, torch.Tensor) and isinstance(batch, Mapping | tuple | list) and batch:
        batch = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
    is_smaller = isinstance(batch, torch.Tensor) and not batch.is_nested and batch.ndim and size not in batch.shape
    return min(size, len(batch)) if is_smaller else size


class Workers:
    """The processes that load batches ahead. In a slow first step they fill a queue, which hides their pace."""

    def __init__(self) -> None:
        self._iterator: Any = lambda: None
        self._count = 0
        self._backlog: list[int | None] = []
        self._waits_s: list[float] = []
        self._times_asked = 0

    def note_warm_up(self, iterator: Any, *, after_first_step: bool) -> None:
        """It is about to be asked for a batch."""
        if iterator._num_workers:
            self._iterator, self._count = weakref.ref(iterator), iterator._num_workers
        if iterator._num_workers and after_first_step and iterator._num_yielded:
            unfinished = _unfinished(iterator)
            self._backlog.append(None if unfinished is None else iterator._send_idx - iterator._rcvd_idx - unfinished)

    def note_measured(self, iterator: Any, wait_s: float) -> None:
        if iterator._num_workers and iterator._num_yielded > 1:  # The first batch also waits for them to start.
            self._iterator, self._count = weakref.ref(iterator), iterator._num_workers
            self._waits_s.append(wait_s)

    def is_draining(self) -> bool:
        """Whether the steps still live on batches from the first step's time."""
        iterator, backlog = self._iterator(), self._backlog
        if iterator is None or iterator._shutdown or 0 in backlog or (backlog and _unfinished(iterator) == 0):
            return False
        queue = self._count * iterator._prefetch_factor
        self._times_asked += 1
        counted = [each for each in backlog if each is not None]
        is_falling = sum(counted[-self._count :]) < sum(counted[-2 * self._count : -self._count])
        return (len(backlog) < queue or is_falling) and self._times_asked <= _MOST_QUEUES * queue

    def burst_length(self, measured_s: float) -> int | None:
        """Slow workers deliver all at once. This is their number, if the measured steps cut such a burst in two."""
        if self._count < 2 or len(self._waits_s) % self._count == 0:
            return None
        usual_s = median(self._waits_s)
        return self._count if max(self._waits_s) - usual_s > max(_LONG_WAIT_S, _LARGE_SHARE * measured_s) else None

    def stop(self) -> None:
        """Killed workers would leave their temporary folders behind."""
        if (iterator := self._iterator()) is not None:
            iterator._shutdown_workers()


def _unfinished(iterator: Any) -> int | None:
    try:
        return int(iterator._tasks_outstanding - iterator._data_queue.qsize())
    except NotImplementedError:  # macOS
        return None
