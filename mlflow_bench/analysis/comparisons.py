"""Comparing two variants, metric by metric."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from statistics import median
from typing import Any, Literal

from mlflow_bench.analysis import intervals
from mlflow_bench.analysis.intervals import Estimate
from mlflow_bench.record.metrics import COMPARED_STATISTICS, STATISTICS, Metrics, samples_needed, split_statistic
from mlflow_bench.record.settings import logged_value
from mlflow_bench.results.model import Comparison, Round, VariantResult, Verdict
from mlflow_bench.results.steps import present
from mlflow_bench.results.summary import percentile

Method = Literal["paired", "separate"]
ONE_ROUND = "one round gives no verdict"
MEASURED_ONCE = "measured once"
FROM_ZERO = "no ratio to 0; give it a budget"


def pair_fields(baseline: VariantResult, candidate: VariantResult) -> dict[str, Any]:
    names = {"baseline": baseline.name, "candidate": candidate.name}
    return {"case": candidate.case, "case_label": candidate.case_label, **names}


def shared_meanings(*variants: VariantResult) -> Metrics:
    """One side may be older than a declaration, or lack a stage."""
    declared = {name: metric for each in variants for name, metric in each.declared.items()}
    return Metrics(declared, {stage for each in variants for stage in each.stages})


def comparable_metrics(variant: VariantResult, metrics: Metrics) -> list[str]:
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
        return (bool(metric.quality), *kind, bases[base], STATISTICS.get(statistic or "", -1))

    return sorted(filter(wanted, variant.metrics), key=place)


def round_values(variant: VariantResult, metric: str) -> dict[int, float]:
    """A figure from outside the rounds counts as one round. A file whose rounds lack a statistic has their steps."""
    base, statistic = split_statistic(metric)
    found = variant.by_round(metric)
    if not found and statistic in STATISTICS:
        series = {each.round: _series(each, base) for each in variant.rounds if each.status == "finished"}
        found = {at: percentile(sorted(own), STATISTICS[statistic]) for at, own in series.items() if own}
    return found if found and all(map(math.isfinite, found.values())) else {0: variant.metrics[metric]}


def was_logged(variant: VariantResult, name: str) -> bool:
    """Such a value lacks a figure only if it was not finite."""
    return any(name in each.steps or name in each.observed for each in variant.rounds)


def too_few_samples(metric: str, *variants: VariantResult) -> str | None:
    """Why a percentile gets no verdict, if so."""
    needed, base = samples_needed(metric), split_statistic(metric)[0]
    rounds = [each for variant in variants for each in variant.rounds if needed > 1 and each.status == "finished"]
    fewest = min(filter(None, (each.observed.get(base) or len(_series(each, base)) for each in rounds)), default=needed)
    return f"needs {needed} samples a round, and has {fewest}; raise steps" if fewest < needed else None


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
    method: Method = "paired",
    also: Sequence[str] = (),
) -> list[Comparison]:
    """Every metric of either side, and those in `also`. One that cannot be compared has a note and no ratio."""
    metrics = shared_meanings(baseline, candidate)
    names = dict.fromkeys([*comparable_metrics(baseline, metrics), *comparable_metrics(candidate, metrics), *also])
    compared = []
    for name in names:
        # A script's file may have a minimum or a median in place of a mean.
        base, statistic = split_statistic(name)
        stands_in = statistic in ("min", "median") and any(
            name in side.metrics and base not in side.metrics and not was_logged(side, base)
            for side in (baseline, candidate)
        )
        fields: dict[str, Any] = pair_fields(baseline, candidate) | {
            "metric": name,
            "method": method,
            "baseline_value": baseline.metrics.get(name),
            "candidate_value": candidate.metrics.get(name),
            "better": metrics[name].better,
            "in_summary": metrics.is_summarized(name) or name in also or stands_in,
        }
        compared.append(Comparison(**fields | _judge(baseline, candidate, name, metrics, margin, method)))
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


def ratio_fields(estimate: Estimate, margin: float, lower_is_better: bool) -> dict[str, Any]:
    found = verdict(estimate.interval, margin, lower_is_better=lower_is_better)
    return {"ratio": estimate.ratio, "ci": estimate.interval, "verdict": found, "p_value": estimate.p_value}


def difference_fields(estimate: Estimate, margin: float, lower_is_better: bool) -> dict[str, Any]:
    """`margin` is in the metric's unit."""
    half = estimate.half_width
    interval = None if half is None else (estimate.shift - half, estimate.shift + half)
    found = verdict(interval, margin, lower_is_better=lower_is_better, level=0)
    return {"ratio": None, "ci": None, "difference_ci": interval, "verdict": found, "p_value": estimate.p_value}


def no_verdict(note: str) -> dict[str, Any]:
    return {"ratio": None, "ci": None, "verdict": "inconclusive", "note": note}


def unlike_sources(metric: str, memory: Sequence[str | None], energy: Sequence[str | None]) -> str | None:
    """Why figures from these sources must not be compared, if so."""
    kind = Metrics().source(metric)
    sources = dict.fromkeys(memory if kind == "memory" else energy if kind else ())
    if len(sources) < 2:
        return None
    return f"unlike sources ({' and '.join(map(str, sources))}){'; see peak_rss_mib' if kind == 'memory' else ''}"


def unlike_texts(variants: Iterable[VariantResult]) -> str | None:
    """Why their quality must not be compared, if so. Perplexity, say, depends on the tokenizer."""
    digests = {each.provenance.get("quality_digest") for each in variants}
    return "unlike tokens behind it" if len(digests) > 1 else None


def _judge_quality(baseline: VariantResult, candidate: VariantResult, metric: str, margin: float) -> dict[str, Any]:
    if unlike := unlike_texts((baseline, candidate)):
        return no_verdict(unlike)
    before, after = baseline.metrics[metric], candidate.metrics[metric]
    lower = shared_meanings(baseline, candidate)[metric].better == "lower"
    if before <= 0:
        # Rounding alone takes a divergence above 0, and no margin can be a share of that.
        return no_verdict(FROM_ZERO)
    if after <= 0:
        fields = difference_fields(Estimate(after - before, 0.0, 1), margin * before, lower)
    else:
        fields = ratio_fields(Estimate(math.log(after / before), 0.0, 1), margin, lower)
    return fields | {"note": MEASURED_ONCE}


def _series(trial: Round, name: str) -> list[float]:
    return present(trial.steps.get("time_ms" if name == "step_ms" else name, []))


def _step_by_step(baseline: VariantResult, candidate: VariantResult, rounds: list[int], whole: Estimate) -> Estimate:
    """In lockstep, neighbouring steps share the machine's drift, so the median of their ratios is the sharper estimate.

    A change to only some of the steps can move that median and the medians' own ratio apart. `whole` stands then.
    """
    sides = [{each.round: _series(each, "step_ms") for each in side.rounds} for side in (baseline, candidate)]
    pairs = [(sides[0].get(at, []), sides[1].get(at, [])) for at in rounds]
    in_lockstep = all(logged_value("schedule", each.params) == "lockstep" for each in (baseline, candidate))
    if not (in_lockstep and whole.half_width and all(len(a) == len(b) > 2 and min(*a, *b) > 0 for a, b in pairs)):
        return whole
    ratios = [math.exp(median(math.log(y / x) for x, y in zip(a, b, strict=True))) for a, b in pairs]
    found = intervals.paired([1.0] * len(ratios), ratios, pilot=candidate.pilot_rounds)
    return found if abs(found.shift - whole.shift) <= whole.half_width else whole


def _judge(
    baseline: VariantResult, candidate: VariantResult, metric: str, metrics: Metrics, margin: float, method: Method
) -> dict[str, Any]:
    sides = (baseline, candidate)
    if absent := [side.name for side in sides if metric not in side.metrics]:
        return no_verdict(f"missing in {' and '.join(absent)}")
    if unlike := unlike_sources(metric, [s.memory_source for s in sides], [s.energy_source for s in sides]):
        return no_verdict(unlike)
    if metrics[metric].quality:
        return _judge_quality(baseline, candidate, metric, margin)
    ours, theirs = (round_values(side, metric) for side in sides)
    shared = sorted(ours.keys() & theirs.keys())
    a, b = ([own[at] for at in (shared if method == "paired" else own)] for own in (ours, theirs))
    if not a:
        return no_verdict("they have no finished round in common")
    estimator = partial(intervals.paired, pilot=candidate.pilot_rounds) if method == "paired" else intervals.separate
    lower = metrics[metric].better == "lower"
    if min(*a, *b) > 0:
        estimate = estimator(a, b)
        if metric == "step_ms_median" and method == "paired":
            estimate = _step_by_step(baseline, candidate, shared, estimate)
        fields = ratio_fields(estimate, margin, lower)
    else:
        estimate = estimator(a, b, plain=True)
        fields = difference_fields(estimate, margin * abs(baseline.metrics[metric]), lower)
    withheld = {"verdict": "inconclusive", "p_value": None}
    if few := too_few_samples(metric, *sides):
        fields |= withheld | {"ci": None, "difference_ci": None, "note": few}
    elif estimate.error is None:
        fields["note"] = ONE_ROUND
    elif stopped := [side for side in sides if side.status != "finished"]:
        # Stopping when the figures look good is how false alarms are made.
        fields |= withheld | {"note": f"{stopped[0].name} did not finish its rounds"}
    elif doubted := [side.name for side in sides if side.metrics.get("doubt_count")]:
        fields["note"] = f"{' and '.join(doubted)} in doubt"
        # Against a baseline that did less than was asked, anything looks worse.
        if fields["verdict"] != "worse" or baseline.metrics.get("doubt_count"):
            fields |= withheld
    elif broken := [side.name for side in sides if side.metrics.get("nan_count")]:
        fields["note"] = f"{' and '.join(broken)} had non-finite losses"
        if fields["verdict"] != "worse":
            fields |= withheld
    elif fields["verdict"] == "inconclusive" and method == "paired" and fields["ratio"]:
        fields["rounds_needed"] = intervals.rounds_needed(estimate, len(a), margin)
        if fields["rounds_needed"] is None:
            fields["note"] = f"over {intervals.MOST_ROUNDS:,} rounds would be needed; use more steps"
    return fields
