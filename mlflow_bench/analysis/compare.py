"""Comparing two variants: metric by metric, and in what they computed."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, Literal

from mlflow_bench.analysis import intervals
from mlflow_bench.analysis.intervals import Estimate
from mlflow_bench.record.metrics import COMPARED_STATISTICS, STATISTICS, Metric, Metrics, split_statistic
from mlflow_bench.results.model import Agreement, Comparison, Output, VariantResult, Verdict
from mlflow_bench.results.soundness import Problem, problems, shared_meanings, unequal_work, varied_sizes, work_unit
from mlflow_bench.results.summary import percentile

Method = Literal["paired", "separate"]


def pair_fields(baseline: VariantResult, candidate: VariantResult) -> dict[str, Any]:
    names = {"baseline": baseline.name, "candidate": candidate.name}
    return {"case": candidate.case, "case_label": candidate.case_label, **names}


def round_values(variant: VariantResult, metric: str, per: str | None = None) -> dict[int, float]:
    """A figure from outside the rounds counts as one round. A file whose rounds lack a statistic has their steps."""
    base, statistic = split_statistic(metric)
    found = variant.by_round(metric)
    if not found and statistic in STATISTICS:
        series = {each.round: each.series(base) for each in variant.rounds if each.status == "finished"}
        found = {at: percentile(sorted(own), STATISTICS[statistic]) for at, own in series.items() if own}
    if not (found and all(map(math.isfinite, found.values()))):
        found = {0: variant.metrics[metric]}
    if per is None:
        return found
    work = variant.by_round(per)
    return {at: value / (work.get(at) or variant.metrics[per]) for at, value in found.items()}


def interval(variant: VariantResult, metric: str) -> tuple[float, float] | None:
    """The 95% interval of one variant's own figure, from how its rounds vary. A peak is no mean, and has none."""
    meanings = variant.meanings
    if meanings[metric].quality or meanings.is_peak(metric):
        return None
    if any(each.kind in ("missing", "few_samples") for each in problems(metric, variant)):
        return None
    value, rounds = variant.metrics[metric], list(round_values(variant, metric).values())
    plain = min(value, *rounds) <= 0
    own = intervals.paired([1.0] * len(rounds), rounds, plain=plain, looks=variant.looks, pilot=variant.pilot_rounds)
    if (half := own.half_width) is None:
        return None
    factor = math.exp(min(half, 100))
    return (value - half, value + half) if plain else (value / factor, value * factor)


def was_logged(variant: VariantResult, name: str) -> bool:
    """Such a value lacks a figure only if it was not finite."""
    return any(name in each.steps or name in each.observed for each in variant.rounds)


def unjudged(
    baseline: VariantResult, candidate: VariantResult, metrics: Iterable[str], why: Problem
) -> list[Comparison]:
    """What a gate is given where there is nothing to compare, so that it does not pass in silence."""
    return [Comparison(**pair_fields(baseline, candidate), metric=each, problems=[why]) for each in metrics]


def compare_variants(
    baseline: VariantResult,
    candidate: VariantResult,
    margin: float,
    method: Method = "paired",
    also: Sequence[str] = (),
    *,
    same_work: bool = False,
) -> list[Comparison]:
    """Compare every metric of either side, and those in `also`."""
    sides = (baseline, candidate)
    metrics, unit = shared_meanings(*sides), unequal_work(*sides)
    compared = []
    for name in dict.fromkeys([*_comparable(baseline, metrics), *_comparable(candidate, metrics), *also]):
        # A script's file may have a minimum or a median in place of a mean.
        base, statistic = split_statistic(name)
        stands_in = statistic in ("min", "median") and any(
            name in side.metrics and base not in side.metrics and not was_logged(side, base) for side in sides
        )
        fields: dict[str, Any] = pair_fields(*sides) | {
            "metric": name,
            "method": method,
            "baseline_value": baseline.metrics.get(name),
            "candidate_value": candidate.metrics.get(name),
            "better": metrics[name].better,
            "in_summary": name in also or stands_in or any(s.is_summarized(name) for s in sides if name in s.metrics),
            "problems": problems(name, *sides, same_work=same_work),
        }
        if unit and metrics.is_per_step(name):
            fields |= {"per": unit, "work": (baseline.metrics[unit], candidate.metrics[unit])}
        compared.append(_measured(Comparison(**fields), sides, margin, metrics[name]))
    return compared


def verdict(interval: tuple[float, float] | None, margin: float, *, lower_is_better: bool, level: float = 1) -> Verdict:
    """`level` is where the two sides are equal: 1 for a ratio, 0 for a difference."""
    if interval is None:
        return "inconclusive"
    low, high = interval
    if low >= level - margin and high <= level + margin:
        return "same"
    if low <= level <= high:
        return "inconclusive"
    return "better" if (high < level) == lower_is_better else "worse"


def with_estimate(comparison: Comparison, estimate: Estimate, margin: float, *, plain: bool) -> Comparison:
    """Add the interval, and the verdict as far as its problems allow one. A `plain` estimate is of a difference."""
    lower, found = comparison.lower_is_better, comparison.problems
    half = None if any(each.kind == "few_samples" for each in found) else estimate.half_width
    fields: dict[str, Any]
    if plain:
        ends = None if half is None else (estimate.shift - half, estimate.shift + half)
        reach = margin * abs(comparison.values[0] or 0.0)
        fields = {"difference_ci": ends, "verdict": verdict(ends, reach, lower_is_better=lower, level=0)}
    else:
        ends = None if half is None else estimate.interval
        fields = {"ratio": estimate.ratio, "ci": ends, "verdict": verdict(ends, margin, lower_is_better=lower)}
    if estimate.error is None:
        found = [*found, Problem("one_round")]
    # Against a baseline that did less than was asked, anything looks worse.
    only_flattered = all(each.only_flatters and each.of == comparison.candidate for each in found)
    if not found or (only_flattered and fields["verdict"] == "worse"):
        return comparison.model_copy(update=fields | {"p_value": estimate.p_value})
    return comparison.model_copy(update=fields | {"verdict": "inconclusive", "problems": found})


def with_problem(comparison: Comparison, problem: Problem) -> Comparison:
    return comparison.model_copy(update={"problems": [*comparison.problems, problem], "p_value": None})


def agreements(baseline: VariantResult, candidate: VariantResult) -> list[Agreement]:
    """For each output of both: the first round in which they part, or else the one where they differ most.

    Steps of another size cannot compute the same thing, and are not checked.
    """
    sides = (baseline, candidate)
    unequal = unequal_work(*sides)
    if varied_sizes(*sides) and (unequal or not work_unit(*sides)):
        return []
    theirs = {each.round: each for each in candidate.rounds if each.status == "finished"}
    found: dict[str, list[Agreement]] = {}
    for ours in baseline.rounds:
        if ours.status == "finished" and ours.round in theirs:
            for name, output in ours.outputs.items():
                if (other := theirs[ours.round].outputs.get(name)) and not (unequal and name == "loss"):
                    found.setdefault(name, []).append(_agreement(pair_fields(*sides), name, output, other))
    return [
        next((each for each in rounds if not each.agree), None) or max(rounds, key=lambda a: a.largest_difference or 0)
        for rounds in found.values()
    ]


def _comparable(variant: VariantResult, metrics: Metrics) -> list[str]:
    """Times first, then rates, memory, energy and quality. A statistic follows its mean."""

    def wanted(name: str) -> bool:
        base, statistic = split_statistic(name)
        if statistic in (None, *COMPARED_STATISTICS) or metrics[name].headline:
            return metrics[name].is_judged
        # A minimum is compared only where there is no mean, as in a script's file.
        return statistic == "min" and metrics[name].is_judged and base not in variant.metrics

    bases = {base: at for at, base in enumerate(dict.fromkeys(split_statistic(name)[0] for name in variant.metrics))}

    def place(name: str) -> tuple[int, ...]:
        metric, (base, statistic) = metrics[name], split_statistic(name)
        kind = (metric.is_energy, metric.is_memory, metric.unit != "ms", base not in ("step_ms", "peak_memory_mib"))
        return (bool(metric.quality), *kind, name == "other_ms", bases[base], STATISTICS.get(statistic or "", -1))

    return sorted(filter(wanted, variant.metrics), key=place)


def _measured(comparison: Comparison, sides: Sequence[VariantResult], margin: float, metric: Metric) -> Comparison:
    if any(each.leaves_no_ratio for each in comparison.problems):
        return comparison
    if metric.quality:
        before, after = (side.metrics[comparison.metric] for side in sides)
        if before <= 0:  # Rounding alone takes a divergence above 0, and no margin can be a share of that.
            return with_problem(comparison, Problem("from_zero"))
        estimate = Estimate(math.log(after / before) if after > 0 else after - before, 0.0, 1)
        return with_estimate(comparison.model_copy(update={"measured_once": True}), estimate, margin, plain=after <= 0)
    ours, theirs = (round_values(side, comparison.metric, comparison.per) for side in sides)
    shared = sorted(ours.keys() & theirs.keys())
    a, b = ([own[at] for at in (shared if comparison.method == "paired" else own)] for own in (ours, theirs))
    if not a:
        return with_problem(comparison, Problem("no_shared_round"))
    plain = min(*a, *b) <= 0
    if comparison.method == "paired":
        estimate = intervals.paired(a, b, plain=plain, looks=sides[1].looks, pilot=sides[1].pilot_rounds)
    else:
        estimate = intervals.separate(a, b, intervals.drift_of(metric, fmean(a), plain=plain), plain=plain)
    return with_estimate(comparison.model_copy(update={"rounds": len(b)}), estimate, margin, plain=plain)


def _agreement(pair: dict[str, Any], name: str, a: Output, b: Output) -> Agreement:
    tolerance = max((each.tolerance for each in (a, b) if each.tolerance is not None), default=None)
    # Variants may take different numbers of steps, so loss curves are compared as far as both go.
    gaps = [[_gap(x, y) for x, y in zip(p, q, strict=False)] for p, q in zip(a.rows, b.rows, strict=False)]
    firsts = [next((at for at, gap in enumerate(row) if gap > (tolerance or 0.0)), None) for row in gaps]
    parted = [at for at in firsts if at is not None]
    largest = max((gap for row in gaps for gap in row), default=0.0)
    same_shape = name == "loss" or [len(row) for row in a.rows] == [len(row) for row in b.rows]
    return Agreement(
        **pair,
        output=name,
        agree=any(gaps) and same_shape and not parted,
        first_difference=min(parted, default=None),
        largest_difference=largest if tolerance is not None and math.isfinite(largest) else None,
        length=max(map(len, gaps), default=0),
        rows=(len(parted), len(gaps)),
        tolerance=tolerance,
    )


def _gap(a: float, b: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)):
        return math.inf
    return 0.0 if a == b else abs(a - b) / max(abs(a), abs(b))
