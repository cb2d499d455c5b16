"""Which configuration is best: the order, the Pareto front, and the rows that cannot be told from the first."""

import math
from collections.abc import Sequence
from functools import partial

from mlflow_bench.analysis import intervals
from mlflow_bench.analysis.comparisons import (
    round_values,
    shared_meanings,
    too_few_samples,
    unlike_sources,
    unlike_texts,
)
from mlflow_bench.limits import Budget, broken, ranking_limits
from mlflow_bench.record.metrics import Metrics
from mlflow_bench.results.model import Ranked, Ranking, Result, VariantResult

_RIVALS = 16  # The first rows, which the others are tested against. All pairs of 1,000 rows would take minutes.


def rank(
    variants: Sequence[VariantResult], margin: float, rank_by: str | None = None, within: Sequence[Budget] = ()
) -> Ranking:
    """Every finished configuration, best first. Those that break a limit, or lack the metric, come last."""
    finished = [each for each in variants if each.status == "finished" and each.rounds]
    metrics = shared_meanings(*finished)
    speed = _speed_metric(finished, metrics, rank_by)
    if not finished or (by := rank_by or speed) is None:
        return Ranking()

    having = [each for each in finished if by in each.metrics]
    unlike = unlike_sources(by, [each.memory_source for each in having], [each.energy_source for each in having])
    if metrics[by].quality:
        unlike = unlike_texts(having)

    def problems(variant: VariantResult) -> list[str]:
        found = broken(within, variant.metrics)
        found += [f"{by} has {unlike}"] if unlike else []
        if variant.metrics.get("doubt_count"):
            said = (each.partition(";")[0] for each in variant.warnings if each.startswith("in doubt"))
            found.append(next(said, "in doubt"))
        if count := variant.metrics.get("nan_count"):
            found.append(f"{count:.0f} losses were not finite")
        return list(dict.fromkeys(found if by in variant.metrics else [*found, f"{by} was not measured"]))

    ordered = sorted(finished, key=lambda v: (bool(problems(v)), by not in v.metrics, _cost(v, by, metrics)))
    fitting = [each for each in ordered if not problems(each)]
    memory = _memory_metric(finished)
    front = _front(fitting, (speed, memory), metrics, margin) if speed and memory else set()
    tied = _tied(fitting, by, margin)
    rows = [
        Ranked(
            name=each.name,
            case=each.case,
            case_label=each.case_label,
            value=each.metrics.get(by),
            ci=interval(each, by),
            fits=place < len(fitting),
            pareto=place in front,
            tied=tied.get(place),
            reason="; ".join(problems(each)) or None,
        )
        for place, each in enumerate(ordered)
    ]
    return Ranking(rank_by=by, pareto_of=(speed, memory) if speed and memory else None, ranking=rows)


def contests(result: Result) -> list[list[VariantResult]]:
    """The rows that fit, case by case and best first, if each case has a winner of its own. Otherwise none.

    Where only a step's time orders the cases, the smallest problem comes first, and that answers nothing.
    """
    if result.rank_by != "step_ms" or result.settings.rank_by or ranking_limits(result.settings):
        return []
    cases: dict[str, list[VariantResult]] = {label: [] for label in result.cases()}
    for row, variant in result.ranked():
        if row.fits:
            cases[variant.case_label].append(variant)
    return list(filter(None, cases.values())) if len(cases) > 1 and max(map(len, cases.values())) > 1 else []


def interval(variant: VariantResult, metric: str) -> tuple[float, float] | None:
    """The 95% interval of one configuration's figure."""
    if metric not in variant.metrics or variant.meanings[metric].quality or too_few_samples(metric, variant):
        return None
    return intervals.around(variant.metrics[metric], list(round_values(variant, metric).values()), variant.pilot_rounds)


def _speed_metric(variants: Sequence[VariantResult], metrics: Metrics, rank_by: str | None) -> str | None:
    """The first time or rate that all have."""
    others = variants[0].metrics if variants else ()
    for name in filter(None, [rank_by, "tokens_per_s", "step_ms", *others]):
        is_speed = metrics[name].is_judged and (metrics[name].is_time or metrics[name].merge == "rate")
        if is_speed and all(name in each.metrics for each in variants):
            return name
    return None


def _memory_metric(variants: Sequence[VariantResult]) -> str | None:
    sources = [each.memory_source for each in variants]
    for name in ("peak_memory_mib", "peak_rss_mib"):
        if all(name in each.metrics for each in variants) and not unlike_sources(name, sources, []):
            return name
    return None


def _cost(variant: VariantResult, metric: str, metrics: Metrics) -> float:
    """Lower is better."""
    value = variant.metrics.get(metric, 0.0)
    return -value if metrics[metric].better == "higher" else value


def _front(variants: Sequence[VariantResult], names: tuple[str, str], metrics: Metrics, margin: float) -> set[int]:
    """The places of those that no other on the front beats. A difference within the margin is none, lest noise decide.

    Only a row on the front can displace another. Otherwise steps within the margin would add up along a chain of rows.
    """
    costs = [[_cost(each, name, metrics) for name in names] for each in variants]
    logs = [[math.copysign(1, cost) * math.log(abs(cost) or 1e-300) for cost in own] for own in costs]

    def wins(ours: int, theirs: int) -> bool:
        return any(b - a > math.log1p(margin) for a, b in zip(logs[ours], logs[theirs], strict=True))

    front: set[int] = set()
    for at in sorted(range(len(logs)), key=lambda at: sum(logs[at])):  # A row comes after any that beats it.
        if not any(wins(rival, at) and not wins(at, rival) for rival in front):
            front.add(at)
    return front


def _tied(variants: Sequence[VariantResult], metric: str, margin: float) -> dict[int, bool]:
    """By place, whether a row could be the best: no row above it is confidently better. One with no interval has none.

    The order came from the same figures, so any pair could have been the one that is tested. The level is shared out
    over the pairs of the rows that are still in the running, and rows leave one by one, as in Holm's method.
    """
    if variants and shared_meanings(*variants)[metric].quality:
        best, *rest = (each.metrics[metric] for each in variants)
        return {at: abs(value - best) <= margin * abs(best) for at, value in enumerate(rest, 1)}
    rounds = {at: round_values(each, metric) for at, each in enumerate(variants) if interval(each, metric)}
    if 0 not in rounds:
        return {}

    def p_value(above: int, below: int) -> float:
        # Only the variants of one case were interleaved.
        paired = (
            variants[above].case_label == variants[below].case_label and rounds[above].keys() == rounds[below].keys()
        )
        a, b = list(rounds[above].values()), list(rounds[below].values())
        estimator = partial(intervals.paired, pilot=variants[above].pilot_rounds) if paired else intervals.separate
        found = estimator(a, b, plain=min(*a, *b) <= 0).p_value
        return 1.0 if found is None else found

    p_values = {at: min(p_value(rival, at) for rival in rounds if rival < min(at, _RIVALS)) for at in rounds if at}
    tied, best = dict.fromkeys(p_values, True), variants[0].metrics[metric]
    for left, at in zip(range(len(rounds), 1, -1), sorted(p_values, key=p_values.__getitem__), strict=True):
        if p_values[at] > intervals.LEVEL / (left * (left - 1) / 2):
            break
        tied[at] = abs(variants[at].metrics[metric] - best) <= margin * abs(best)
    return tied
