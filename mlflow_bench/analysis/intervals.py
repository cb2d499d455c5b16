"""Intervals for a ratio, on logarithms. The unit is a round or a benchmark, never a step.

With `plain` they are for a difference, which values of 0 or less still have.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

from mlflow_bench.record.metrics import Metric
from mlflow_bench.results.summary import standard_deviation

LEVEL = 0.05
_POWER = 0.8
# How far a machine's speed is taken to drift between runs that were not interleaved, as a standard deviation.
DRIFT = 0.03
# A benchmark that runs until it is settled is judged only after so many rounds.
LOOKS = (4, 6, 9, 14, 21, 32, 48, 72, 108, 162, 243, 365, 547, 821)
# With these levels, the intervals of all looks hold together at 95%.
_FIRST_LEVEL, _LEVEL_SHRINKS = 0.02, 0.72


def level_after(rounds: int, *, looks: bool) -> float:
    """The chance that an interval of so many rounds may miss. Before the first look, nothing has been judged."""
    if not looks or rounds < LOOKS[0]:
        return LEVEL
    return _FIRST_LEVEL * _LEVEL_SHRINKS ** sum(look < rounds for look in LOOKS)


@dataclass(frozen=True)
class Estimate:
    """A log ratio, or a difference. `error` is its standard error, and None where there is too little to tell."""

    shift: float
    error: float | None = None
    freedom: float = 0
    level: float = LEVEL

    @property
    def ratio(self) -> float:
        return math.exp(self.shift)

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.half_width is None:
            return None
        half = min(self.half_width, 100)
        return math.exp(self.shift - half), math.exp(self.shift + half)

    @property
    def half_width(self) -> float | None:
        return None if self.error is None else t_quantile(self.freedom, 1 - self.level / 2) * self.error

    @property
    def p_value(self) -> float | None:
        """Two-sided, against a ratio of 1. It is scaled to the level, so it is under 5% if the interval excludes 1."""
        if self.error is None:
            return None
        if self.error == 0:  # Memory may not vary at all.
            return float(self.shift == 0)
        return min(2 * t_below(self.freedom, -abs(self.shift) / self.error) * LEVEL / self.level, 1.0)


def t_below(freedom: float, t: float) -> float:
    """Student's distribution function. SciPy is slow to import, and a single round never needs it."""
    from scipy.special import stdtr

    return float(stdtr(freedom, t))


@lru_cache(1024)
def t_quantile(freedom: float, share: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, share))


def paired(
    baseline: Sequence[float],
    candidate: Sequence[float],
    *,
    plain: bool = False,
    looks: bool = False,
    pilot: int | None = None,
) -> Estimate:
    """Rounds of one benchmark: a paired t interval. A journal with a `pilot` keeps the interval of that spread."""
    scaled = [b - a if plain else math.log(b / a) for a, b in zip(baseline, candidate, strict=True)]
    if len(scaled) < 2:
        return Estimate(scaled[0])
    spread_from = scaled[:pilot] if pilot and standard_deviation(scaled[:pilot]) else scaled
    error = standard_deviation(spread_from) / math.sqrt(len(scaled))
    return Estimate(fmean(scaled), error, len(spread_from) - 1, level_after(len(scaled), looks=looks))


def drift_of(metric: Metric, size: float, *, plain: bool) -> float:
    """What `separate` allows for. A difference needs the figure's `size`, and memory does not drift."""
    return 0.0 if metric.is_memory else DRIFT * (abs(size) if plain else 1)


def separate(baseline: Sequence[float], candidate: Sequence[float], drift: float, *, plain: bool = False) -> Estimate:
    """Rounds that were not interleaved: Welch's interval.

    A drift moves all rounds of a side alike, so they cannot show it. It is no estimate, and so adds degrees of freedom.
    """
    scale = float if plain else math.log
    sides = [[scale(value) for value in side] for side in (baseline, candidate)]
    shift = fmean(sides[1]) - fmean(sides[0])
    if min(map(len, sides)) < 2:
        return Estimate(shift)
    parts = [standard_deviation(side) ** 2 / len(side) for side in sides]
    spread = sum(part**2 / (len(side) - 1) for part, side in zip(parts, sides, strict=True))
    variance = sum(parts) + 2 * drift**2
    return Estimate(shift, math.sqrt(variance), min(variance**2 / spread, 1000) if spread else 1000)


def against_history(earlier: Sequence[float], value: float, *, plain: bool = False) -> Estimate:
    """One benchmark against earlier ones: a prediction interval, which takes in the drift between them."""
    scale = float if plain else math.log
    scaled = [scale(each) for each in earlier]
    shift = scale(value) - fmean(scaled)
    if len(scaled) < 2:
        return Estimate(shift)
    return Estimate(shift, standard_deviation(scaled) * math.sqrt(1 + 1 / len(scaled)), len(scaled) - 1)


def smallest_change(spread: float, rounds: int) -> float:
    """The log ratio that so many rounds find four times in five, if their log ratios have this standard deviation."""
    return (t_quantile(rounds - 1, 1 - LEVEL / 2) + t_quantile(rounds - 1, _POWER)) * spread / math.sqrt(rounds)


def holm(p_values: Sequence[float]) -> list[bool]:
    """Which are significant, with one chance of a false alarm in twenty over all of them."""
    significant = [False] * len(p_values)
    for place, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        if p_values[index] > LEVEL / (len(p_values) - place):
            break
        significant[index] = True
    return significant
