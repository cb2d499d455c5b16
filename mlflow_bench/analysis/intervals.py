"""Intervals for a ratio. All work on logarithms, and the unit is a round or a benchmark, never a step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev, variance

from scipy.special import stdtr, stdtrit

LEVEL = 0.05
_POWER = 0.8
MOST_ROUNDS = 1000


@dataclass(frozen=True)
class Estimate:
    """A log ratio. `error` is its standard error, and None where there is too little to tell."""

    log_ratio: float
    error: float | None = None
    freedom: float = 0

    @property
    def ratio(self) -> float:
        return math.exp(self.log_ratio)

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.error is None:
            return None
        half = min(float(stdtrit(self.freedom, 1 - LEVEL / 2)) * self.error, 100)
        return math.exp(self.log_ratio - half), math.exp(self.log_ratio + half)

    @property
    def p_value(self) -> float | None:
        """Two-sided, against a ratio of 1."""
        if self.error is None:
            return None
        if self.error == 0:  # Memory may not vary at all.
            return float(self.log_ratio == 0)
        return 2 * float(stdtr(self.freedom, -abs(self.log_ratio) / self.error))


def paired(baseline: Sequence[float], candidate: Sequence[float]) -> Estimate:
    """Rounds of one benchmark: a paired t interval."""
    logs = [math.log(b / a) for a, b in zip(baseline, candidate, strict=True)]
    if len(logs) < 2:
        return Estimate(logs[0])
    return Estimate(fmean(logs), stdev(logs) / math.sqrt(len(logs)), len(logs) - 1)


def separate(baseline: Sequence[float], candidate: Sequence[float]) -> Estimate:
    """Rounds of two benchmarks: Welch's interval. It knows nothing of drift between them."""
    sides = [[math.log(value) for value in side] for side in (baseline, candidate)]
    log_ratio = fmean(sides[1]) - fmean(sides[0])
    if min(map(len, sides)) < 2:
        return Estimate(log_ratio)
    parts = [variance(side) / len(side) for side in sides]
    scale = sum(part**2 / (len(side) - 1) for part, side in zip(parts, sides, strict=True))
    return Estimate(log_ratio, math.sqrt(sum(parts)), sum(parts) ** 2 / scale if scale else 1)


def against_history(earlier: Sequence[float], value: float) -> Estimate:
    """One benchmark against earlier ones: a prediction interval, which takes in the drift between them."""
    logs = [math.log(each) for each in earlier]
    log_ratio = math.log(value) - fmean(logs)
    if len(logs) < 2:
        return Estimate(log_ratio)
    return Estimate(log_ratio, stdev(logs) * math.sqrt(1 + 1 / len(logs)), len(logs) - 1)


def rounds_needed(estimate: Estimate, rounds: int, margin: float) -> int | None:
    """The rounds with which a fresh benchmark reaches a verdict four times in five, if it is like this one."""
    if estimate.error is None:
        return None
    spread = estimate.error * math.sqrt(rounds)
    room = max(abs(estimate.log_ratio), math.log1p(margin) - abs(estimate.log_ratio))
    for count in range(rounds + 1, MOST_ROUNDS + 1):
        if float(stdtrit(count - 1, 1 - LEVEL / 2) + stdtrit(count - 1, _POWER)) * spread / math.sqrt(count) <= room:
            return count
    return None


def holm(p_values: Sequence[float]) -> list[bool]:
    """Which are significant, with one chance of a false alarm in twenty over all of them."""
    significant = [False] * len(p_values)
    for place, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        if p_values[index] > LEVEL / (len(p_values) - place):
            break
        significant[index] = True
    return significant
