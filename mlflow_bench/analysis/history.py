"""Runs over time: comparable series with their change points, and one run against its past."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, geometric_mean

from mlflow_bench.analysis.compare import with_estimate, with_problem
from mlflow_bench.analysis.intervals import LEVEL, against_history, t_below
from mlflow_bench.analysis.leaderboard import differing
from mlflow_bench.limits import FEWEST_EARLIER
from mlflow_bench.record.metrics import Metrics
from mlflow_bench.results.model import Comparison, PastRun, VariantResult
from mlflow_bench.results.soundness import Problem, problems, shared_meanings, unequal_work, work_unit

_SHORTEST_LEVEL = 3


@dataclass(frozen=True)
class Series:
    """Comparable runs, oldest first. `changes` maps the first run of a new level to its ratio to the old one.

    With `per`, the steps differed in work, and the values are per that unit: NaN for a run that did not count it.
    Runs that are `unsound` make no level.
    """

    title: str
    metric: str
    per: str | None
    runs: list[PastRun]
    values: list[float]
    unsound: dict[int, list[Problem]]
    changes: dict[int, float]


def series_of(runs: Iterable[PastRun], metric: str, margin: float) -> list[Series]:
    groups: dict[tuple[str, str, str, str | None], list[PastRun]] = {}
    ordered = sorted(runs, key=lambda run: (run.started_at, run.place_in_benchmark))
    twins = _twins(ordered)
    for run in ordered:
        if metric in run.metrics:
            source = {"energy": run.energy_source, "memory": run.memory_source, None: None}[Metrics().source(metric)]
            case = run.case_label if (run.fingerprint, run.name) in twins else ""
            groups.setdefault((str(run.fingerprint), run.name, case, source), []).append(run)
    titles = _titles([(group[-1], source) for (*_, source), group in groups.items()])
    return [_series(title, group, metric, margin) for title, group in zip(titles, groups.values(), strict=True)]


def against_past(variant: VariantResult, past: Sequence[PastRun], metric: str, margin: float, most: int) -> Comparison:
    """`past` has earlier runs with the variant's fingerprint, newest first.

    One that tripped a gate is left out: it would widen the interval, and let the same regression pass next time.
    """
    own, by_case = problems(metric, variant), bool(_twins(past))
    past = [run for run in past if not run.tripped_gate and (not by_case or run.case_label == variant.case_label)]
    past = [run for run in past if problems(metric, run, variant) == own]
    if per := _unit([variant, *past[:most]], metric):
        past = [run for run in past if not _uncounted(run, per)]
    past = past[:most]
    comparison = Comparison(
        case=variant.case,
        case_label=variant.case_label,
        baseline=f"{len(past)} earlier runs",
        candidate=variant.name,
        metric=metric,
        method="history",
        candidate_value=variant.metrics.get(metric),
        better=variant.meanings[metric].better,
        problems=own + _uncounted(variant, per),
    )
    if any(each.leaves_no_ratio for each in comparison.problems):
        return comparison
    if len(past) < FEWEST_EARLIER:
        return with_problem(comparison, Problem("few_earlier", value=FEWEST_EARLIER))
    earlier, value = [_value(run, metric, per) for run in past], _value(variant, metric, per)
    plain = min(value, *earlier) <= 0
    level = fmean(earlier) if plain else geometric_mean(earlier)
    work = (fmean(run.metrics[per] for run in past), variant.metrics[per]) if per else None
    fields = {"baseline_value": level * work[0] if work else level, "per": per, "work": work}
    estimate = against_history(earlier, value, plain=plain)
    return with_estimate(comparison.model_copy(update=fields), estimate, margin, plain=plain)


def change_points(values: Sequence[float], margin: float) -> list[int]:
    """The index of the first value of each new level. The values are positive and in order of time.

    A penalised least-squares fit proposes the points. Its penalty rests on a noise estimate that is poor for a
    short series, so each point must also pass a t-test that is corrected for every place it might have been.
    """
    if len(values) < 2 * _SHORTEST_LEVEL:
        return []
    import numpy

    logs = numpy.log(values)
    noise = max(1.4826 * float(numpy.median(numpy.abs(numpy.diff(logs)))) / math.sqrt(2), margin / 10, 1e-6)
    bounds = _best_levels(((logs - logs.mean()) / noise).tolist(), penalty=2 * math.log(len(values)))
    listed = logs.tolist()
    while len(bounds) > 2:
        levels = [listed[start:end] for start, end in pairwise(bounds)]
        doubts = [_doubt(before, after, margin) for before, after in pairwise(levels)]
        if max(doubts) <= LEVEL / len(values):
            break
        del bounds[1 + doubts.index(max(doubts))]
    return bounds[1:-1]


def _series(title: str, runs: list[PastRun], metric: str, margin: float) -> Series:
    per = _unit(runs, metric)
    values = [_value(run, metric, per) for run in runs]
    found = [problems(metric, run) or [p for p in problems(metric, run, runs[-1]) if not p.of] for run in runs]
    unsound = {at: own for at, run in enumerate(runs) if (own := found[at] + _uncounted(run, per))}
    places = [at for at in range(len(runs)) if at not in unsound]
    sound = [values[at] for at in places]
    changes = {}
    if sound and min(sound) > 0 and (points := change_points(sound, margin)):
        levels = [geometric_mean(sound[start:end]) for start, end in pairwise([0, *points, len(sound)])]
        changes = {places[at]: after / before for at, (before, after) in zip(points, pairwise(levels), strict=True)}
    return Series(title, metric, per, runs, values, unsound, changes)


def _unit(runs: Sequence[VariantResult], metric: str) -> str | None:
    """A commit can change a step's work, or stop counting it, and leave the fingerprint as it is."""
    return unequal_work(*filter(work_unit, runs)) if shared_meanings(*runs).is_per_step(metric) else None


def _uncounted(run: VariantResult, per: str | None) -> list[Problem]:
    return [Problem("missing", of=run.name, metric=per)] if per and not run.metrics.get(per) else []


def _value(run: VariantResult, metric: str, per: str | None) -> float:
    return run.metrics[metric] / ((run.metrics.get(per) or math.nan) if per else 1)


def _titles(latest: Sequence[tuple[PastRun, str | None]]) -> list[str]:
    """For each series' last run and source: model, machine and variant, and what else differs where those are equal."""
    alike: dict[str, list[int]] = {}
    for index, (run, source) in enumerate(latest):
        subject = " on ".join(filter(None, [run.model or run.workload, run.machine]))
        parts = [subject, "" if run.name == "default" else run.name, run.case_label, source]
        alike.setdefault(", ".join(filter(None, parts)), []).append(index)
    titles: dict[int, str] = {}
    for title, indexes in alike.items():
        runs = [latest[index][0] for index in indexes]
        names = differing([run.traits for run in runs])
        params = [name for name in names if any(name in run.params for run in runs)]
        # Digests follow from params, and the fingerprint from everything, so each is named only where it must be.
        for chosen in (params, names):
            told = [[f"{name}={run.traits[name][:200]}" for name in chosen if name in run.traits] for run in runs]
            if len(set(map(tuple, told))) == len(runs):
                break
        else:
            told = [[*own, f"fingerprint {run.fingerprint}"] for own, run in zip(told, runs, strict=True)]
        titles |= {index: ", ".join([title, *own]) for index, own in zip(indexes, told, strict=True)}
    return [titles[index] for index in range(len(latest))]


def _twins(runs: Iterable[PastRun]) -> set[tuple[str, str]]:
    """Fingerprints and variants that one benchmark had twice: in cases that differ only in `python`, say."""
    counts = Counter((run.benchmark, str(run.fingerprint), run.name) for run in runs)
    return {(fingerprint, variant) for (_, fingerprint, variant), count in counts.items() if count > 1}


def _best_levels(values: list[float], penalty: float) -> list[int]:
    """The bounds of the levels with the least squared error plus `penalty` each, by optimal partitioning."""
    import numpy

    sums = numpy.concatenate([[0.0], numpy.cumsum(values)])
    cost = numpy.concatenate([[0.0], numpy.full(len(values), math.inf)])
    last_start = {}
    for end in range(_SHORTEST_LEVEL, len(values) + 1):
        starts = numpy.arange(end - _SHORTEST_LEVEL + 1)
        # The sum of the squared values is the same for every partition, and is left out.
        costs = cost[starts] + penalty - (sums[end] - sums[starts]) ** 2 / (end - starts)
        last_start[end], cost[end] = int(costs.argmin()), costs.min()
    bounds = [len(values)]
    while bounds[0]:
        bounds.insert(0, last_start[bounds[0]])
    return bounds


def _doubt(before: list[float], after: list[float], margin: float) -> float:
    """The p-value of a pooled t-test, or 1 for a shift within the margin.

    Each level gives up the run that speaks most for the shift, so that one stray run makes no level.
    """
    before, after = sorted((sorted(before), sorted(after)), key=fmean)
    before, after = before[1:], after[:-1]
    means = fmean(before), fmean(after)
    shift = means[1] - means[0]
    if shift <= math.log1p(margin):
        return 1.0
    freedom = len(before) + len(after) - 2
    squares = sum((value - mean) ** 2 for side, mean in zip((before, after), means, strict=True) for value in side)
    error = math.sqrt(squares / freedom * (1 / len(before) + 1 / len(after)))
    return 2 * t_below(freedom, -shift / error) if error else 0.0
