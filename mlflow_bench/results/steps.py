"""A trial's steps as columns, merged over its ranks."""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlflow_bench.record.events import StepTimed
from mlflow_bench.record.metrics import Metrics

Columns = Mapping[str, Sequence[float | None]]
AT = "_at"  # The column that says when each step ended.


def mean(values: Sequence[float]) -> float:
    """Unlike `statistics.fmean`, it takes infinities of both signs."""
    return sum(values) / len(values)


def present(column: Sequence[float | None]) -> list[float]:
    return [value for value in column if value is not None]


@dataclass
class _RankSteps:
    """A column is an array of doubles until a step lacks its value. Rows would take ten times the memory."""

    count: int = 0
    columns: dict[str, Any] = field(default_factory=dict)

    def add(self, row: dict[str, float]) -> None:
        for name in row:
            if name not in self.columns:
                self.columns[name] = [None] * self.count or array("d")
        for name, column in self.columns.items():
            if name in row:
                column.append(row[name])
            elif isinstance(column, list):
                column.append(None)
            else:
                self.columns[name] = [*column, None]
        self.count += 1


@dataclass
class Steps:
    """Each rank's steps arrive in order. Those of the warm-up have negative indexes."""

    stages: dict[str, None] = field(default_factory=dict)
    samples: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    _warmup: dict[int, _RankSteps] = field(default_factory=lambda: defaultdict(_RankSteps))
    _measured: dict[int, _RankSteps] = field(default_factory=lambda: defaultdict(_RankSteps))

    def add(self, event: StepTimed) -> None:
        row = {"time_ms": event.time_ms, "cpu_s": event.cpu_s, AT: event.at, **event.values}
        if event.other_ms is not None:
            row.setdefault("other_ms", event.other_ms)
        for stage, time_ms in event.stages.items():
            row[f"{stage}_ms"] = time_ms
        if event.index >= 0:
            self.stages.update(dict.fromkeys(event.stages))
            for name, values in event.samples.items():
                self.samples[name] += values
        (self._warmup if event.index < 0 else self._measured)[event.rank].add(row)

    def columns(self, world_size: int, metrics: Metrics, *, warmup: bool = False) -> dict[str, Sequence[float | None]]:
        """Only steps that every rank finished count."""
        ranks = list((self._warmup if warmup else self._measured).values())
        if len(ranks) < world_size:
            return {}
        if len(ranks) == 1:
            return dict(ranks[0].columns)
        count = min(each.count for each in ranks)
        tables = [{name: column[:count] for name, column in each.columns.items()} for each in ranks]
        names = dict.fromkeys(name for table in tables for name, column in table.items() if present(column))
        merged: dict[str, Sequence[float | None]] = {name: _over_ranks(name, tables, metrics) for name in names}
        times = zip(*(present(table["time_ms"]) for table in tables), strict=True)
        return merged | {"rank_spread_ms": [max(each) - min(each) for each in times]}


def _over_ranks(name: str, tables: Sequence[Columns], metrics: Metrics) -> list[float | None]:
    """A step takes as long as its slowest rank, and does the work of all."""

    def by_step(column: str) -> Iterable[tuple[float | None, ...]]:
        return zip(*(table.get(column) or [None] * len(table[AT]) for table in tables), strict=True)

    merge = "slowest" if name == AT else metrics[name].merge
    if merge == "rate":
        pairs = zip(by_step(name), by_step(metrics.timer(name)), strict=True)
        return [_joint_rate(rates, times) if present(rates) else None for rates, times in pairs]
    join: Callable[[list[float]], float] = _largest if merge == "slowest" else sum if merge == "sum" else mean
    return [join(values) if (values := present(each)) else None for each in by_step(name)]


def _largest(values: list[float]) -> float:
    return math.nan if any(map(math.isnan, values)) else max(values)


def _joint_rate(rates: Sequence[float | None], times: Sequence[float | None]) -> float:
    if not (longest := max(present(times), default=0.0)):
        return sum(present(rates))
    return sum(rate * (time or 0.0) for rate, time in zip(rates, times, strict=True) if rate is not None) / longest
