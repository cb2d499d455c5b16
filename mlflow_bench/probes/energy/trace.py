"""One source's readings, which are (seconds, value) pairs in time order, and its mean power over a stretch of them."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from mlflow_bench.probes.cards.card import Unavailable
from mlflow_bench.probes.energy.source import Source

# Up to a period is lost at each end of a window, and what remains must be more than half of it.
_PERIODS_PER_WINDOW = 4.5
_WHOLE = ""
Readings = Sequence[tuple[float, float]]

# A figure must rest on this much of its window, and on several updates of a 100 ms counter.
_MIN_SHARE = 0.5
_MIN_SPAN_S = 0.45


@dataclass
class Trace:
    """The readings are by rail, up to the source's first failure. `on_gpu`: the trial uses this host's GPU."""

    source: Source
    on_gpu: bool = False
    readings: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    failure: str | None = None

    def sample(self, clock: Callable[[], float]) -> None:
        if self.failure:
            return
        source, before_s = self.source, clock()
        try:
            values = source.rails.read() if source.rails else {_WHOLE: float(source.read())}
        except Exception as error:
            self.failure = f"{source.name} failed during the trial ({error})"
            return
        at_s = (before_s + clock()) / 2
        for rail, value in values.items():
            readings = self.readings.setdefault(rail, [])
            if source.is_counter and readings and value < readings[-1][1]:
                self.failure = f"the counter of {source.name} went backwards during the trial"
            readings.append((at_s, value))

    def power_w(self, start_s: float, end_s: float, lag_s: float) -> float:
        if self.failure:
            raise Unavailable(self.failure)
        power_w = sum(self._rail_power_w(rail, start_s, end_s, lag_s) for rail in self.readings or [_WHOLE])
        if not 0 < power_w <= self.source.max_w:
            raise Unavailable(f"{self.source.name} gave an impossible {power_w:.0f} W")
        return power_w

    def shortest_window_s(self) -> float | None:
        """What the slowest rail needs. None until each one that must move has shown its pace."""
        if not self.source.rails or self.failure:
            return 0.0
        periods_s = [update_period_s(readings) for rail, readings in self.readings.items() if not self._may_rest(rail)]
        if not self.readings or not all(periods_s):
            return None
        return _PERIODS_PER_WINDOW * max(filter(None, periods_s), default=0.0)

    def leave_out_frozen(self) -> None:
        """On macOS 27 the CPU's counter is often frozen while the GPU's works. Go on with the GPU's alone."""
        if not self.source.rails or self.failure:
            return
        still = [rail for rail, readings in self.readings.items() if readings[0][1] == readings[-1][1]]
        if frozen := [rail for rail in still if not self._may_rest(rail)]:
            self.source = self.source.gpu_alone(self._too_few(frozen[0], self.readings[frozen[0]]))
            self.readings = {rail: readings for rail, readings in self.readings.items() if self._may_rest(rail)}

    def _may_rest(self, rail: str) -> bool:
        rails = self.source.rails
        return rails is not None and rail in rails.may_rest and not (self.on_gpu and rail in rails.of_the_gpu)

    def _rail_power_w(self, rail: str, start_s: float, end_s: float, lag_s: float) -> float:
        # Hours of earlier readings must not slow the runner while a step is timed.
        readings = self.readings.get(rail, [])
        readings = readings[bisect_left(readings, (start_s,)) : bisect_left(readings, (end_s, math.inf))]
        if not self.source.is_counter:
            power_w = gauge_mean(readings, start_s, end_s, lag_s)
        elif (power_w := counter_rate(readings, start_s, end_s)) is None and self._may_rest(rail):
            power_w = resting_rate(readings, start_s, end_s)
        if power_w is None:
            raise Unavailable(self._too_few(rail, readings))
        return power_w

    def _too_few(self, rail: str, readings: Readings) -> str:
        name = f"the {rail} rail of {self.source.name}" if rail else self.source.name
        if rail and len(readings) > 2 and readings[0][1] == readings[-1][1]:
            return f"{name} is frozen: it stood still for {readings[-1][0] - readings[0][0]:.0f} s"
        return f"{name} gave too few new readings in the window; raise energy_window"


def counter_rate(readings: Readings, start_s: float, end_s: float) -> float | None:
    """A counter's rise per second, between its first and last update inside the window.

    The value at a window's boundary is stale by up to one period. Just after an update it is not,
    and what accrued between two updates inside the window is the window's own.
    """
    updates = _updates([reading for reading in readings if start_s <= reading[0] <= end_s])
    return _slope(updates) if _covers(updates, end_s - start_s) else None


def resting_rate(readings: Readings, start_s: float, end_s: float) -> float | None:
    """The same for a counter that stands still while its part is off: its rise from end to end, which may be 0."""
    inside = [reading for reading in readings if start_s <= reading[0] <= end_s]
    return _slope(inside) if _covers(inside, end_s - start_s) else None


def update_period_s(readings: Readings) -> float | None:
    """The usual time between a counter's updates. None until there have been three."""
    updates = _updates(readings)
    return median(now[0] - before[0] for before, now in pairwise(updates)) if len(updates) > 2 else None


def gauge_mean(readings: Readings, start_s: float, end_s: float, lag_s: float = 0.0) -> float | None:
    """A level's mean over time. Readings in the first `lag_s` still show what ran before, and are left out."""
    inside = [reading for reading in readings if start_s + lag_s <= reading[0] <= end_s]
    if not _covers(inside, end_s - start_s - lag_s):
        return None
    area = sum((now_s - before_s) * (now + before) / 2 for (before_s, before), (now_s, now) in pairwise(inside))
    return area / (inside[-1][0] - inside[0][0])


def _updates(readings: Readings) -> Readings:
    return [now for before, now in pairwise(readings) if now[1] != before[1]]


def _slope(readings: Readings) -> float:
    (first_s, first), (last_s, last) = readings[0], readings[-1]
    return (last - first) / (last_s - first_s)


def _covers(readings: Readings, length_s: float) -> bool:
    return len(readings) > 2 and readings[-1][0] - readings[0][0] >= max(_MIN_SPAN_S, _MIN_SHARE * length_s)
