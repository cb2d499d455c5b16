"""How numbers and verdicts are written, and which of them a summary shows."""

from collections.abc import Sequence

from mlflow_bench.results.model import Comparison, GateCheck, VariantResult

_ALWAYS_SHOWN = (
    "tokens_per_s",
    "peak_memory_mib",
    "energy_j_per_step",
    "energy_j_per_token",
    "estimated_energy_j_per_step",
)


def number(value: float | None) -> str:
    """Four significant digits."""
    if value is None:
        return "missing"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def ratio(comparison: Comparison) -> str:
    return "" if comparison.ratio is None else f"{comparison.ratio:.3f}"


def interval(comparison: Comparison) -> str:
    return "" if comparison.ci is None else " to ".join(f"{end:.3f}" if end < 100 else ">100" for end in comparison.ci)


def delta(comparison: Comparison) -> str:
    if comparison.ratio is None or comparison.baseline_value is None or comparison.candidate_value is None:
        return ""
    difference = comparison.candidate_value - comparison.baseline_value
    return ("+" if difference > 0 else "") + number(difference)


def verdict(comparison: Comparison) -> str:
    if comparison.ratio is None:
        return comparison.note or ""
    if comparison.rounds_needed:
        return f"{comparison.verdict} (needs about {comparison.rounds_needed} rounds)"
    return comparison.verdict


def gate(check: GateCheck) -> str:
    where = f" ({check.case_label})" if check.case_label else ""
    subject = f"{check.metric}:{100 * check.threshold:g}%, {check.candidate} against {check.baseline}{where}"
    return f"gate {'FAILED' if check.fails else check.outcome} on {subject}: {check.detail}"


def is_headline(metric: str) -> bool:
    return metric in _ALWAYS_SHOWN or (
        metric.endswith(("_ms", "_energy_j")) and "/" not in metric and metric != "rank_spread_ms"
    )


def headlines(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Resident memory stands in where the allocators' peaks could not be compared."""
    has_memory = any(each.metric == "peak_memory_mib" and each.ratio is not None for each in comparisons)
    return [
        each
        for each in comparisons
        if is_headline(each.metric)
        or each.metric.endswith(("_min", "_median"))
        or each.method == "history"
        or (each.metric == "peak_rss_mib" and not has_memory)
    ]


def own_headlines(variant: VariantResult) -> dict[str, float]:
    """For a variant that has nothing to be compared with."""
    return {name: v for name, v in variant.metrics.items() if is_headline(name) or name in ("final_loss", "mfu")}
