"""Which configuration is best: the order, the Pareto front, and the rows that cannot be told from the first."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from mlflow_bench.analysis import intervals
from mlflow_bench.analysis.compare import interval, round_values
from mlflow_bench.analysis.intervals import Estimate
from mlflow_bench.limits import ranking_limits
from mlflow_bench.record.metrics import WORK_UNITS, Metrics
from mlflow_bench.results.model import Ranked, Result, VariantResult
from mlflow_bench.results.soundness import breaches, contests, problems, shared_meanings

RATES = tuple(f"{unit}_per_s" for unit in WORK_UNITS)
_RIVALS = 16  # The first rows, which the others are tested against. All pairs of 1,000 rows would take minutes.


@dataclass(frozen=True)
class _Row:
    """A configuration in the race. Its costs are logarithms, unless some are 0 or less, and lower is better.

    `cost` is its figure, less the drift of the rounds that it ran in. `variance` is a round's, without that drift.
    """

    variant: VariantResult
    cost: float
    rounds: dict[int, float]
    block: str
    variance: float = 0.0
    freedom: int = 0


def ranked(result: Result) -> Result:
    """Add every finished configuration, best first. Those that break a limit, or are unsound, come last."""
    settings, finished = (
        result.settings,
        [each for each in result.variants if each.status == "finished" and each.rounds],
    )
    metrics = shared_meanings(*finished)
    speed = _speed_metric(finished, metrics, settings.rank_by)
    if not finished or (by := settings.rank_by or speed) is None:
        return result
    between = [each for each in problems(by, *finished, same_work=True) if not each.of]
    limits = ranking_limits(settings)
    found = {id(v): list(dict.fromkeys([*problems(by, v), *breaches(limits, v), *between])) for v in finished}
    fitting: list[VariantResult] = []
    tied: dict[int, bool] = {}
    racing: set[int] = set()
    ties_by = None
    for group in contests([each for each in finished if not found[id(each)]], by, settings):
        order = _race(result, group, by, metrics, tied, racing) if group else []
        level = order[:1] + [each for each in order if tied.get(id(each))]
        if level[1:] and (breaker := _tie_breaker(level, metrics, by)):
            ties_by, behind = breaker, [each for each in order[1:] if not tied.get(id(each))]
            order = _race(result, level, breaker, metrics, tied, racing) + behind
            tied.pop(id(order[0]), None)
        fitting += order
    others = [each for each in finished if found[id(each)]]
    others.sort(key=lambda each: (by not in each.metrics, _sign(by, metrics) * each.metrics.get(by, 0.0)))
    memory = _memory_metric(finished)
    is_one_contest = len(contests(fitting, by, settings)) == 1
    axes = (speed, memory) if speed and memory else None
    front = _front(fitting, axes, metrics, result.margin) if axes and is_one_contest else set()
    rows = [
        Ranked(
            name=each.name,
            case=each.case,
            case_label=each.case_label,
            value=each.metrics.get(by),
            ci=interval(each, by),
            fits=place < len(fitting),
            pareto=place in front,
            tied=tied.get(id(each)),
            racing=id(each) in racing,
            problems=found[id(each)],
        )
        for place, each in enumerate([*fitting, *others])
    ]
    return result.model_copy(update={"rank_by": by, "ties_by": ties_by, "pareto_of": axes, "ranking": rows})


def _speed_metric(variants: Sequence[VariantResult], metrics: Metrics, rank_by: str | None) -> str | None:
    """The first time or rate that all have."""
    others = variants[0].metrics if variants else ()
    for name in filter(None, [rank_by, *RATES, "step_ms", *others]):
        is_speed = metrics[name].is_judged and (metrics[name].is_time or metrics[name].merge == "rate")
        if is_speed and all(name in each.metrics for each in variants):
            return name
    return None


def _tie_breaker(variants: Sequence[VariantResult], metrics: Metrics, by: str) -> str | None:
    names = [name for name in variants[0].metrics if name != by and metrics[name].breaks_ties]
    return next((name for name in names if not problems(name, *variants)), None)


def _memory_metric(variants: Sequence[VariantResult]) -> str | None:
    names = ("peak_memory_mib", "peak_rss_mib")
    return next((name for name in names if not any(p.leaves_no_ratio for p in problems(name, *variants))), None)


def _sign(metric: str, metrics: Metrics) -> int:
    return -1 if metrics[metric].better == "higher" else 1


def _front(variants: Sequence[VariantResult], names: tuple[str, str], metrics: Metrics, margin: float) -> set[int]:
    """The places of those that no other on the front beats. A difference within the margin is none, lest noise decide.

    Only a row on the front can displace another. Otherwise steps within the margin would add up along a chain of rows.
    """
    logs = [[_sign(n, metrics) * math.log(abs(each.metrics[n]) or 1e-300) for n in names] for each in variants]

    def wins(ours: int, theirs: int) -> bool:
        return any(b - a > math.log1p(margin) for a, b in zip(logs[ours], logs[theirs], strict=True))

    front: set[int] = set()
    for at in sorted(range(len(logs)), key=lambda at: sum(logs[at])):  # A row comes after any that beats it.
        if not any(wins(rival, at) and not wins(at, rival) for rival in front):
            front.add(at)
    return front


def _race(
    result: Result, group: list[VariantResult], by: str, metrics: Metrics, tied: dict[int, bool], racing: set[int]
) -> list[VariantResult]:
    """Order one contest, best first, and note by their ids which variants are `tied` and which are still `racing`.

    A row is out if any row above it beats it. The test is one-sided, and its level is shared among the other rows.
    """
    sign, values = _sign(by, metrics), [round_values(each, by) for each in group]
    plain = min(*(each.metrics[by] for each in group), *(v for own in values for v in own.values())) <= 0
    scale = float if plain else math.log
    rows = [
        _Row(
            each,
            sign * scale(each.metrics[by]),
            {at: sign * scale(value) for at, value in own.items()},
            "" if result.interleaved else each.case_label,
        )
        for each, own in zip(group, values, strict=True)
    ]
    blocks = dict.fromkeys(row.block for row in rows)
    fitted = {id(r.variant): r for block in blocks for r in _fit([row for row in rows if row.block == block])}
    best, *rest = rows = sorted((fitted[id(each)] for each in group), key=lambda row: row.cost)
    reach = result.margin * abs(best.cost) if plain else math.log1p(result.margin)
    drift = intervals.drift_of(metrics[by], best.cost, plain=plain)
    apart = _told_apart(result, best.variant, by)
    for place, row in enumerate(rest, 1):
        key, is_close = id(row.variant), row.cost - best.cost <= reach
        if metrics[by].quality:
            tied[key] = is_close
            continue
        gaps = [_gap(rival, row, drift, len(rows)) for rival in rows[: min(place, _RIVALS)]]
        if (half := gaps[0].half_width) is None:
            continue
        is_beaten = any(gap.half_width is not None and gap.shift > gap.half_width for gap in gaps)
        is_apart = (row.variant.case_label, row.variant.name) in apart
        tied[key] = not is_apart and (is_close or not is_beaten)
        if not (is_beaten or is_apart) and row.block == best.block and abs(gaps[0].shift) + half > reach:
            racing |= {key, id(best.variant)}
    return [row.variant for row in rows]


def _fit(rows: list[_Row]) -> list[_Row]:
    """Split the costs of interleaved rows into each row's part and each round's, by least squares.

    A row gets the larger of its own variance and the pooled one, since a few rounds can look steady by chance.
    """
    numbers = sorted({at for row in rows for at in row.rounds})
    freedom = sum(len(row.rounds) - 1 for row in rows) - (len(numbers) - 1)
    if freedom < 1:
        return rows
    import numpy

    costs = numpy.array([[row.rounds.get(at, math.nan) for at in numbers] for row in rows])
    ran = 1.0 - numpy.isnan(costs)
    counts = ran.sum(axis=1)
    centred = numpy.nan_to_num(costs - numpy.nanmean(costs, axis=1, keepdims=True))
    weights = numpy.diag(ran.sum(axis=0)) - (ran.T / counts) @ ran
    effects = numpy.linalg.lstsq(weights, centred.sum(axis=0), rcond=1e-9)[0]
    drifts = ran @ effects / counts
    squares = ((centred - ran * (effects - drifts[:, None])) ** 2).sum(axis=1)
    own = squares / numpy.maximum(counts - 1, 1) * len(rows) / (len(rows) - 1)
    variances = numpy.maximum(own, squares.sum() / freedom)
    return [
        replace(row, cost=row.cost - round(drift, 12), variance=variance, freedom=freedom)
        for row, drift, variance in zip(rows, drifts.tolist(), variances.tolist(), strict=True)
    ]


def _gap(above: _Row, below: _Row, drift: float, rows: int) -> Estimate:
    """How much more the lower row costs, with an interval whose lower end is the one-sided test."""
    shared = above.rounds.keys() & below.rounds.keys() if above.block == below.block else set()
    count = len(shared) or min(len(above.rounds), len(below.rounds))
    level = 2 * intervals.level_after(count, looks=below.variant.looks) / max(rows - 1, 2)
    if len(shared) > 1 and below.freedom:
        shift = fmean(below.rounds[at] - above.rounds[at] for at in shared)
        return Estimate(shift, math.sqrt((above.variance + below.variance) / count), below.freedom, level)
    apart = intervals.separate(list(above.rounds.values()), list(below.rounds.values()), drift, plain=True)
    return replace(apart, level=level)


def _told_apart(result: Result, best: VariantResult, by: str) -> Collection[tuple[str, str]]:
    """The rows that a pair's own verdict tells from the best. In lockstep, that verdict is the sharper test."""
    # The time's verdict is on `step_ms` only where the steps' work is equal, and then it holds for the rates too.
    speakers = (by, "step_ms") if by in RATES else (by,)
    return {
        (each.case_label, each.baseline if each.candidate == best.name else each.candidate)
        for each in result.conclusions
        if each.case_label == best.case_label and best.name in (each.baseline, each.candidate)
        for aspect in each.aspects
        if aspect.verdict in ("better", "worse") and aspect.metric in speakers
    }
