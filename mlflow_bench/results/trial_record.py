"""Events looked up by their type, and one trial's events as a round's metrics."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mlflow_bench.record.events import (
    UNSEEN,
    Annotation,
    Computed,
    Effective,
    Environment,
    Event,
    Facts,
    LossTolerance,
    Machine,
    MemoryPeaks,
    NoWindow,
    Probes,
    RankEvent,
    Sample,
    TrialEnd,
    TrialStart,
    Values,
)
from mlflow_bench.record.metrics import Metrics
from mlflow_bench.results.energy import energy_summary
from mlflow_bench.results.model import Output, Round
from mlflow_bench.results.steps import AT, Columns, Steps, present
from mlflow_bench.results.summary import sample_counts, summarize_steps

LOSS_TOLERANCE = 1e-3
E = TypeVar("E", bound=Event)
V = TypeVar("V")


@dataclass
class EventsByKind:
    """Of one trial, one variant or the whole benchmark.

    Where events give a name different values, later ones win, and rank 0 wins over the other ranks.
    """

    _events: dict[type[Event], list[Any]] = field(default_factory=lambda: defaultdict(list))

    def add(self, event: Event) -> None:
        self._events[type(event)].append(event)

    def all(self, kind: type[E]) -> list[E]:
        return self._events[kind]

    def first(self, kind: type[E]) -> E | None:
        """Of the lowest rank."""
        return min(self.all(kind), key=_rank, default=None)

    def last(self, kind: type[E]) -> E | None:
        return next(reversed(self.all(kind)), None)

    @property
    def values(self) -> dict[str, float]:
        return self._merged(Values, lambda event: event.values)

    @property
    def params(self) -> dict[str, Any]:
        return self._merged(Effective, lambda event: event.params)

    @property
    def packages(self) -> dict[str, str]:
        return self._merged(Environment, lambda event: event.packages)

    @property
    def environment(self) -> dict[str, str]:
        """What the harness found out about the machine and the interpreter."""
        return self._merged(Machine, lambda event: event.facts) | self._merged(Environment, lambda event: event.facts)

    @property
    def facts(self) -> dict[str, str]:
        return self._merged(Facts, lambda event: event.facts)

    def _merged(self, kind: type[E], part: Callable[[E], Mapping[str, V]]) -> dict[str, V]:
        ordered = sorted(self.all(kind), key=_rank, reverse=True)
        return {name: value for event in ordered for name, value in part(event).items()}


@dataclass
class TrialRecord(EventsByKind):
    steps: Steps = field(default_factory=Steps)
    whole: bool = False
    memory_source: str | None = None
    energy_source: str | None = None
    no_energy_reason: str | None = None

    @property
    def status(self) -> Any:
        """A `Status`, or `discarded` for a trial that was begun in lockstep and repeated alone."""
        return end.status if (end := self.first(TrialEnd)) else "interrupted"

    @property
    def start(self) -> TrialStart:
        return self.all(TrialStart)[0]

    def to_round(
        self, world_size: int, watts_per_core: float | None, prepared: dict[str, float], meanings: Metrics
    ) -> Round:
        """`prepared` are the values that were recorded before any trial."""
        columns, warmup = (self.steps.columns(world_size, meanings, warmup=each) for each in (False, True))
        ended = present(columns.pop(AT, []))
        losses = present([*warmup.get("loss", []), *columns.get("loss", [])])
        metrics = {}
        if self.status == "finished":
            metrics = {name: value for name, value in self.values.items() if math.isfinite(value)}
            metrics |= summarize_steps(columns, self.steps.samples, meanings)
            if all(each.memory_source != UNSEEN for each in self.all(MemoryPeaks)):
                metrics |= self._cpu(columns, watts_per_core, metrics.get("tokens")) | self._memory(world_size)
            metrics |= self._energy(metrics)
            if warmup:
                metrics["warmup_s"] = sum(present(warmup["time_ms"])) / 1000
            if "tflops_per_s" in metrics and (peak := (prepared | metrics).get("peak_tflops")):
                metrics["mfu"] = metrics["tflops_per_s"] / (peak * world_size)
            if losses and math.isfinite(losses[-1]):
                metrics["final_loss"] = losses[-1]
        if losses:
            metrics["nan_count"] = sum(not math.isfinite(loss) for loss in losses)
        columns.pop("cpu_s", None)
        steps = {name: list(column) for name, column in columns.items()}
        start, end = self.start, self.first(TrialEnd)
        return Round(
            round=start.round,
            status=self.status,
            reason=end.reason if end else None,
            whole=self.whole,
            host=start.host,
            started_at=start.at,
            ended_at=end.at if end else None,
            metrics=metrics,
            observed=sample_counts(self.steps.samples, meanings),
            warmup_ms=present(warmup.get("time_ms", [])),
            system=self._system(),
            outputs=self._outputs(losses),
        ).model_copy(update={"steps": steps, "steps_at": ended})

    def _cpu(self, columns: Columns, watts_per_core: float | None, tokens: float | None) -> dict[str, float]:
        cpu_s = sum(present(columns["cpu_s"]))
        # A launcher's steps have their children's time already.
        if not any("launcher" in event.peaks_mib for event in self.all(MemoryPeaks)):
            cpu_s += sum(each.children_cpu_s for each in self.all(Probes))
        metrics = {"cpu_s": cpu_s, "cpu_s_per_step": cpu_s / len(columns["cpu_s"])}
        if watts_per_core:
            metrics["estimated_energy_j_per_step"] = metrics["cpu_s_per_step"] * watts_per_core
            if tokens:
                metrics["estimated_energy_j_per_token"] = metrics["estimated_energy_j_per_step"] / tokens
        return metrics

    def _memory(self, world_size: int) -> dict[str, float]:
        sampled = {int(rank): mib for each in self.all(Probes) for rank, mib in each.tree_peaks_mib.items()}
        early = {int(rank): mib for each in self.all(Probes) for rank, mib in each.warmup_tree_peaks_mib.items()}
        nvml = present([each.nvml_peak_mib for each in self.all(Probes)])
        metrics: dict[str, float] = {}
        for event in self.all(MemoryPeaks):
            peaks, rank = event.peaks_mib, event.rank
            resident = _resident(peaks, sampled.get(rank))
            own = max(nvml, default=None) if event.memory_source == "nvml" else peaks.get("allocated")
            self.memory_source = event.memory_source if own else "rss"
            found = {
                "peak_memory_mib": own or resident,
                "peak_rss_mib": resident,
                "peak_reserved_mib": peaks.get("reserved"),
            }
            if (warmup := event.warmup_mib) and self.memory_source != "nvml":
                found["warmup_peak_memory_mib"] = warmup.get("allocated") if own else _resident(warmup, early.get(rank))
            if world_size > 1:
                found |= {f"rank/{rank}/{name}": value for name, value in found.items()}
            found |= {f"{stage}_peak_memory_mib": mib for stage, mib in event.stages_mib.items()}
            metrics |= {name: max(value, metrics.get(name, value)) for name, value in found.items() if value}
        return metrics

    def _energy(self, metrics: dict[str, float]) -> dict[str, float]:
        reports = [each.energy for each in sorted(self.all(Probes), key=lambda each: each.node) if each.energy]
        summary = energy_summary(reports, tokens_per_step=metrics.get("tokens") or None)
        self.energy_source = summary.source if "energy_j_per_step" in summary.metrics else None
        if self.energy_source is None:
            no_window = self.first(NoWindow)
            self.no_energy_reason = no_window.reason if no_window else summary.reason
        return summary.metrics

    def _system(self) -> dict[str, list[tuple[float, float]]]:
        series = defaultdict(list)
        for sample in self.all(Sample):
            prefix = f"node_{sample.node}_" if sample.node else ""
            for name, value in sample.values.items():
                series[prefix + name].append((sample.at, value))
        return series

    def _outputs(self, losses: list[float]) -> dict[str, Output]:
        outputs = {}
        if losses:
            given = self.first(LossTolerance)
            outputs["loss"] = Output(rows=[losses], tolerance=given.tolerance if given else LOSS_TOLERANCE)
        for event in self.all(Computed):
            if event.rank == 0:
                outputs[event.name] = Output(rows=event.rows, tolerance=event.tolerance)
        return outputs


def _resident(peaks: dict[str, float], sampled: float | None) -> float | None:
    """From the worker's own peaks, and the runner's samples of it and its children."""
    if launcher := peaks.get("launcher"):
        # The kernel knows the largest process exactly. Only samples see several at once.
        return max(peaks["rss"], (sampled or 0) - launcher) if "rss" in peaks else None
    return max(present([peaks.get("rss"), sampled]), default=None)


def _rank(event: Event) -> int:
    return event.rank if isinstance(event, RankEvent | Annotation) else 0
