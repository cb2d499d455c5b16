"""Runs over time: comparable series with their change points, and one run against its past."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import geometric_mean
from typing import Any

from mlflow_bench.analysis.change_points import change_points
from mlflow_bench.analysis.comparisons import estimate_fields, unlike_sources
from mlflow_bench.analysis.intervals import against_history
from mlflow_bench.keys import FEWEST_EARLIER, is_energy
from mlflow_bench.results.model import Comparison, PastRun, VariantResult


@dataclass(frozen=True)
class Series:
    """Comparable runs, oldest first. `changes` maps the first run of a new level to its ratio to the old one."""

    title: str
    metric: str
    runs: list[PastRun]
    changes: dict[int, float]

    @property
    def values(self) -> list[float]:
        return [run.metrics[self.metric] for run in self.runs]


def series_of(runs: Iterable[PastRun], metric: str, margin: float) -> list[Series]:
    groups: dict[tuple[str, str, str | None], list[PastRun]] = {}
    for run in sorted(runs, key=lambda run: run.started_at):
        if metric in run.metrics:
            source = run.energy_source if is_energy(metric) else run.memory_source if "peak_memory" in metric else None
            groups.setdefault((run.fingerprint, run.variant, source), []).append(run)
    found = []
    for (fingerprint, variant, source), group in groups.items():
        values = [run.metrics[metric] for run in group]
        points = change_points(values, margin) if min(values) > 0 else []
        levels = (
            [geometric_mean(values[start:end]) for start, end in pairwise([0, *points, len(values)])] if points else []
        )
        changes = {point: after / before for point, (before, after) in zip(points, pairwise(levels), strict=True)}
        title = ", ".join(filter(None, [variant, group[-1].case_label, source, f"fingerprint {fingerprint}"]))
        found.append(Series(title, metric, group, changes))
    return found


def against_past(variant: VariantResult, past: Sequence[PastRun], metric: str, margin: float, most: int) -> Comparison:
    """`past` has earlier runs with the variant's fingerprint, newest first."""
    earlier = [
        run.metrics[metric]
        for run in past
        if run.metrics.get(metric, 0) > 0
        and not unlike_sources(
            metric, [run.memory_source, variant.memory_source], [run.energy_source, variant.energy_source]
        )
    ][:most]
    value = variant.metrics.get(metric)
    fields: dict[str, Any] = {
        "case": variant.case,
        "case_label": variant.case_label,
        "candidate": variant.name,
        "metric": metric,
    }
    fields |= {"baseline": f"{len(earlier)} earlier runs", "method": "history", "candidate_value": value}
    if variant.status != "finished" or variant.metrics.get("nan_count"):
        note = f"{variant.name} did not finish, or had non-finite losses"
    elif not value or value < 0:
        note = f"missing in {variant.name}"
    elif len(earlier) < FEWEST_EARLIER:
        note = f"it takes {FEWEST_EARLIER} earlier runs with this fingerprint; run without the gate until there are"
    else:
        fields |= estimate_fields(metric, against_history(earlier, value), margin)
        return Comparison(**fields, baseline_value=geometric_mean(earlier))
    return Comparison(**fields, ratio=None, ci=None, verdict="inconclusive", note=note)
