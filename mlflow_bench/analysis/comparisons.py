"""Comparing two variants, metric by metric."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from mlflow_bench.analysis import intervals
from mlflow_bench.analysis.intervals import Estimate
from mlflow_bench.keys import is_energy, lower_is_better
from mlflow_bench.results.model import Comparison, VariantResult, Verdict

_NO_VERDICT = re.compile(r"(rank|sensor|script)/.*|rank_spread_ms|energy_remainder_j")


def pair_fields(baseline: VariantResult, candidate: VariantResult) -> dict[str, Any]:
    names = {"baseline": baseline.name, "candidate": candidate.name}
    return {"case": candidate.case, "case_label": candidate.case_label, **names}


def comparable_metrics(variant: VariantResult) -> list[str]:
    """Time first, then rates, memory and energy."""
    names = [n for n in variant.metrics if lower_is_better(n) is not None and not _NO_VERDICT.fullmatch(n)]
    # A minimum or a median is compared only where there is no mean, as in a script's file.
    names = [n for n in names if not (n.endswith(("_min", "_median")) and n.rpartition("_")[0] in variant.metrics)]

    def place(name: str) -> tuple[bool, bool, bool, bool]:
        return (
            is_energy(name),
            name.endswith("_mib"),
            not name.endswith("_ms"),
            name not in ("step_ms", "peak_memory_mib"),
        )

    return sorted(names, key=place)


def unjudged(baseline: VariantResult, candidate: VariantResult, metrics: Iterable[str], note: str) -> list[Comparison]:
    """What a gate is given where there is nothing to compare, so that it does not pass in silence."""
    fields = pair_fields(baseline, candidate)
    return [
        Comparison(**fields, metric=each, ratio=None, ci=None, verdict="inconclusive", note=note) for each in metrics
    ]


def compare_variants(
    baseline: VariantResult,
    candidate: VariantResult,
    margin: float,
    method: Literal["paired", "separate"] = "paired",
    also: Sequence[str] = (),
) -> list[Comparison]:
    """Every metric of either side, and those in `also`. One that cannot be compared has a note and no ratio."""
    names = dict.fromkeys([*comparable_metrics(baseline), *comparable_metrics(candidate), *also])
    return [_compare(baseline, candidate, name, margin, method) for name in names]


def verdict(metric: str, interval: tuple[float, float] | None, margin: float) -> Verdict:
    if interval is None:
        return "inconclusive"
    low, high = interval
    if low >= 1 - margin and high <= 1 + margin:
        return "same"
    if low <= 1 <= high:
        return "inconclusive"
    return "better" if (high < 1) == lower_is_better(metric) else "worse"


def estimate_fields(metric: str, estimate: Estimate, margin: float) -> dict[str, Any]:
    found = verdict(metric, estimate.interval, margin)
    return {"ratio": estimate.ratio, "ci": estimate.interval, "verdict": found, "p_value": estimate.p_value}


def unlike_sources(metric: str, memory: Sequence[str | None], energy: Sequence[str | None]) -> str | None:
    """Why figures from these sources must not be compared, if so."""
    if metric.endswith(("peak_memory_mib", "peak_reserved_mib")) and len(set(memory)) > 1:
        return f"unlike sources ({' and '.join(map(str, dict.fromkeys(memory)))}); see peak_rss_mib"
    if is_energy(metric) and not metric.startswith("estimated_") and len(set(energy)) > 1:
        return f"unlike sources ({' and '.join(map(str, dict.fromkeys(energy)))})"
    return None


def _compare(
    baseline: VariantResult, candidate: VariantResult, metric: str, margin: float, method: Literal["paired", "separate"]
) -> Comparison:
    sides = (baseline, candidate)
    fields: dict[str, Any] = pair_fields(baseline, candidate) | {
        "metric": metric,
        "method": method,
        "baseline_value": baseline.metrics.get(metric),
        "candidate_value": candidate.metrics.get(metric),
    }

    def without_ratio(note: str) -> Comparison:
        return Comparison(**fields, ratio=None, ci=None, verdict="inconclusive", note=note)

    if absent := [side.name for side in sides if metric not in side.metrics]:
        return without_ratio(f"missing in {' and '.join(absent)}")
    if unlike := unlike_sources(metric, [s.memory_source for s in sides], [s.energy_source for s in sides]):
        return without_ratio(unlike)
    # A value from outside the rounds, or from a script's file, counts as one round.
    a, b = (side.by_round(metric) or {0: side.metrics[metric]} for side in sides)
    if method == "paired":
        shared = sorted(a.keys() & b.keys())
        a, b = {index: a[index] for index in shared}, {index: b[index] for index in shared}
    if not a or min(*a.values(), *b.values()) <= 0:
        return without_ratio("a ratio needs values above 0 from rounds that both finished")
    estimate = (intervals.paired if method == "paired" else intervals.separate)(list(a.values()), list(b.values()))
    fields |= estimate_fields(metric, estimate, margin)
    if estimate.interval is None:
        fields["note"] = "one round gives no verdict"
    elif stopped := [side for side in sides if side.status != "finished"]:
        # Stopping when the figures look good is how false alarms are made.
        fields |= {"verdict": "inconclusive", "p_value": None, "note": f"{stopped[0].name} did not finish its rounds"}
    elif broken := [side.name for side in sides if side.metrics.get("nan_count")]:
        fields["note"] = f"{' and '.join(broken)} had non-finite losses"
        if fields["verdict"] != "worse":
            fields |= {"verdict": "inconclusive", "p_value": None}
    elif fields["verdict"] == "inconclusive" and method == "paired":
        fields["rounds_needed"] = intervals.rounds_needed(estimate, len(a), margin)
        if fields["rounds_needed"] is None:
            fields["note"] = f"over {intervals.MOST_ROUNDS:,} rounds would be needed; use more steps"
    return Comparison(**fields)
