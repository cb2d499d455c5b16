"""Reads one trial's sensors, and reports their mean power in each of its windows."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from mlflow_bench.probes.cards.card import Card, Unavailable, attempt
from mlflow_bench.probes.energy.attribution import counter_rate, gauge_mean
from mlflow_bench.probes.energy.source import Source

# Drivers average utilisation over as much as a second, so asking often adds nothing.
_UTILIZATION_LAG_S = 1.0
_UTILIZATION_PERIOD_S = 0.2
_RECENT_S = 1.0


@dataclass(frozen=True)
class Selection:
    """Attributes:
    counted: The sources whose sum is the trial's energy. If there is none, `reason` says why.
    extra: Sources that are only logged by themselves.
    cards: Those whose utilisation is followed.
    labels: The parts of the `bench.energy` tag.
    """

    counted: Sequence[Source] = ()
    extra: Sequence[Source] = ()
    cards: Sequence[Card] = ()
    labels: Sequence[str] = ()
    reason: str | None = None


@dataclass
class Trace:
    """One source's readings, up to its first failure."""

    source: Source
    readings: list[tuple[float, float]] = field(default_factory=list)
    failure: str | None = None

    def sample(self, clock: Callable[[], float]) -> None:
        if self.failure:
            return
        before_s = clock()
        try:
            value = float(self.source.read())
        except Exception as error:
            self.failure = f"{self.source.name} failed during the trial ({error})"
            return
        if self.source.is_counter and self.readings and value < self.readings[-1][1]:
            self.failure = f"the counter of {self.source.name} went backwards during the trial"
        else:
            self.readings.append(((before_s + clock()) / 2, value))

    def power_w(self, start_s: float, end_s: float, lag_s: float) -> float:
        source = self.source
        if self.failure:
            raise Unavailable(self.failure)
        # Hours of earlier readings must not slow the runner while a step is timed.
        readings = self.readings[bisect_left(self.readings, (start_s,)) :]
        if source.is_counter:
            power_w = counter_rate(readings, start_s, end_s)
        else:
            power_w = gauge_mean(readings, start_s, end_s, lag_s)
        if power_w is None:
            raise Unavailable(f"{source.name} gave too few new readings in the window; raise energy_window")
        if not 0 < power_w <= source.max_w:
            raise Unavailable(f"{source.name} gave an impossible {power_w:.0f} W")
        return power_w


class Meter:
    def __init__(
        self, selection: Selection, idle_w: Mapping[str, float], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.active = bool(selection.counted)
        self._selection = selection
        self._idle_w = idle_w
        self._clock = clock
        self._traces = [Trace(source) for source in (*selection.counted, *selection.extra)]
        self._utilization: dict[Card, list[tuple[float, float]]] = {card: [] for card in selection.cards}
        self._utilization_due_s = float("-inf")

    def sample(self) -> None:
        """Read every source once. A source that fails is dropped, and the report says so."""
        for trace in self._traces:
            trace.sample(self._clock)
        if (now_s := self._clock()) >= self._utilization_due_s:
            self._utilization_due_s = now_s + _UTILIZATION_PERIOD_S
            for card, readings in self._utilization.items():
                if (percent := attempt(card.utilization_percent)) is not None:
                    readings.append((now_s, percent))

    def recent_power_w(self) -> dict[str, float]:
        """Each whole-host source's power over the last second, where known. Cards have a series of their own."""
        now_s, found = self._clock(), {}
        for trace in self._traces:
            if trace.source.card is None:
                with suppress(Unavailable):
                    found[f"{trace.source.key}_power_w"] = trace.power_w(now_s - _RECENT_S, now_s, lag_s=0)
        return found

    def report(self, windows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """What `results.energy` needs of this node, as JSON. With a `reason`, the trial has no total."""
        selection = self._selection
        reason = selection.reason
        reported = []
        for window in windows if self.active else ():
            start_s, end_s = window["start_s"], window["end_s"]
            power_w = {}
            for trace in self._traces:
                try:
                    power_w[trace.source.key] = trace.power_w(start_s, end_s, trace.source.lag_s)
                except Unavailable as error:
                    if trace.source in selection.counted:
                        reason = reason or str(error)
            reported.append(
                {
                    "label": window["label"],
                    "minus": window.get("minus"),
                    "count": window["count"],
                    "length_s": end_s - start_s,
                    "power_w": power_w,
                    "utilization_percent": self._mean_utilization(start_s, end_s),
                    "gpus": len(self._utilization),
                }
            )
        sources = [trace.source for trace in self._traces]
        return {
            "labels": list(selection.labels),
            "counted": [source.key for source in selection.counted],
            "idle_w": {source.key: self._idle_w[source.name] for source in sources if source.name in self._idle_w},
            "windows": reported,
            "reason": reason,
        }

    def _mean_utilization(self, start_s: float, end_s: float) -> float | None:
        means = [gauge_mean(readings, start_s, end_s, _UTILIZATION_LAG_S) for readings in self._utilization.values()]
        known = [mean for mean in means if mean is not None]
        return fmean(known) if known and len(known) == len(means) else None
