"""From steps to a round's metrics, and from rounds to a variant's. What cannot be given is left out, and named."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlflow_bench.record.metrics import BUILT_IN, OBSERVED, STATISTICS, WORK_UNITS, Metrics
from mlflow_bench.results.model import Round
from mlflow_bench.results.steps import Columns, mean, present

FINGERPRINT_VERSION = 1
Samples = Mapping[str, Sequence[float]]


def summarize_steps(columns: Columns, samples: Samples, metrics: Metrics) -> dict[str, float]:
    """One round. `samples` are its observed values, by name."""
    count = len(columns["time_ms"])
    found = {"step_ms": mean(present(columns["time_ms"]))}
    for name, column in columns.items():
        if name in ("time_ms", "cpu_s", "loss"):
            continue
        if name == "other_ms" and metrics.stages and not metrics.is_stage(name):
            # All of a step without stages is outside them.
            pairs = zip(column, columns["time_ms"], strict=True)
            found[name] = mean(present([whole if own is None else own for own, whole in pairs]))
        elif metrics.is_stage(name) or name in (*WORK_UNITS, "flops"):
            # A step without the stage spent no time in it, so stages add up to the step.
            found[name] = sum(present(column)) / count
        elif metrics[name].merge == "rate":
            found[name] = _weighted(present(column), _times_behind(name, columns, metrics))
        else:
            found[name] = mean(present(column))
    for work, (rate, timer, scale) in _rates_of_work(columns, metrics).items():
        done, time_ms = present(columns[work]), sum(present(columns.get(timer, [])))
        if min(done) < 0:
            del found[work]
        elif time_ms:
            found[rate] = scale * sum(done) / time_ms
    for name, values in _apart(samples, metrics).items():
        if name not in BUILT_IN and metrics[name].merge != "rate" and name not in columns:
            found[name] = mean(values)
    for name, values, observed in _distributions([columns], samples, metrics):
        found |= _statistics(name, values, observed)
    return _finite(found)


def sample_counts(samples: Samples, metrics: Metrics) -> dict[str, int]:
    return {name: len(values) for name, values in _apart(samples, metrics).items()}


def summarize(rounds: Sequence[Round], samples: Samples, metrics: Metrics) -> dict[str, float]:
    """The mean over rounds of what every finished round has, but for rates and statistics, which pool the rounds.

    A peak is the highest round's. A measure of quality need only be in the first round.
    """
    finished = [each for each in rounds if each.status == "finished"]
    found = {}
    for name in finished[0].metrics if finished else ():
        if all(name in each.metrics for each in finished):
            values = [each.metrics[name] for each in finished]
            if metrics[name].merge == "rate" and all(_is_timed_rate(name, each) for each in finished):
                found[name] = _weighted(values, [sum(_times_behind(name, each.steps, metrics)) for each in finished])
            else:
                found[name] = max(values) if metrics.is_peak(name) else mean(values)
        elif metrics[name].quality:
            found[name] = mean([each.metrics[name] for each in finished if name in each.metrics])
    for name in ("nan_count", "doubt_count"):
        if counts := [each.metrics[name] for each in rounds if name in each.metrics]:
            found[name] = sum(counts)
    for name, pooled, observed in _distributions([each.steps for each in finished], samples, metrics):
        found |= _statistics(name, pooled, observed)
        if len(pooled) > 1:
            found[f"{name}_sd"] = standard_deviation(pooled)
    return _finite(found)


def omissions(rounds: Sequence[Round], samples: Samples, metrics: Metrics) -> list[str]:
    """Warnings that say which figures are absent or renamed because of what was logged."""
    tables = [each.steps for each in rounds if each.status == "finished"]
    warnings = []
    for name in dict.fromkeys(name for columns in tables for name in columns if name != "loss"):
        values = [value for columns in tables for value in present(columns.get(name, []))]
        warnings += _not_finite(name, values, "steps")
        work = next(filter(None, (_rates_of_work(columns, metrics).get(name) for columns in tables)), None)
        if work and (negative := sum(value < 0 for value in values)):
            warnings.append(f"{name} was negative in {negative:,} of {len(values):,} steps, so there is no {work[0]}")
        elif work and not all(any(columns.get(work[1], [])) for columns in tables):
            warnings.append(f"{work[1]} was 0 in a whole round, so there is no {work[0]}")
    for name, observed in samples.items():
        warnings += _not_finite(name, observed, "observed values")
        if metrics.is_stage(name):
            warnings.append(f"{name} is a stage's time, so the values observed under that name are {OBSERVED}{name}")
    return warnings


def lost_values(recorded: Mapping[str, float], kept: Mapping[str, float]) -> list[str]:
    """Warnings for values that were recorded once, and are not among the metrics as they were given."""
    return [
        f"{name} was recorded, and replaced by the steps' own {name}; rename one of them"
        if math.isfinite(value)
        else f"{name} was recorded as {value}, so it is absent"
        for name, value in recorded.items()
        if kept.get(name) != value
    ]


def percentile(ordered: Sequence[float], rank: float) -> float:
    """Interpolated linearly, as NumPy's is. Importing NumPy here would slow every command."""
    low, part = divmod((len(ordered) - 1) * rank / 100, 1)
    below = ordered[int(low)]
    return below + part * (ordered[int(low) + 1] - below) if part else below


def fingerprint(identity: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return f"{FINGERPRINT_VERSION}-{digest[:16]}"


def _rates_of_work(columns: Columns, metrics: Metrics) -> dict[str, tuple[str, str, float]]:
    """For each logged kind of work: its rate, the times that it is over, and the factor from work per ms."""
    rates = {"tokens": ("tokens_per_s", "time_ms", 1e3), "flops": ("tflops_per_s", "time_ms", 1e-9)}
    rates |= {f"{stage}_tokens": (f"{stage}_tokens_per_s", f"{stage}_ms", 1e3) for stage in metrics.stages}
    if "samples_per_s" not in columns:
        rates["samples"] = ("samples_per_s", "time_ms", 1e3)
    return {work: rate for work, rate in rates.items() if work in columns}


def _is_derived(rate: str, columns: Columns) -> bool:
    if rate == "samples_per_s":  # A workload may log this one itself.
        return "samples" in columns and rate not in columns
    return rate in BUILT_IN or rate.endswith("_tokens_per_s")


def _is_timed_rate(rate: str, trial: Round) -> bool:
    """A rate that was recorded once has no time to be weighted by."""
    return _is_derived(rate, trial.steps) or rate in trial.steps


def _times_behind(rate: str, columns: Columns, metrics: Metrics) -> list[float]:
    """A logged rate holds only for the steps that logged it."""
    times = columns.get(metrics.timer(rate), columns["time_ms"])
    if _is_derived(rate, columns):
        return present(times)
    return [time or 0.0 for time, value in zip(times, columns[rate], strict=True) if value is not None]


def _weighted(values: Sequence[float], weights: Sequence[float]) -> float:
    total = sum(weights)
    return sum(value * weight for value, weight in zip(values, weights, strict=True)) / total if total else mean(values)


def _apart(samples: Samples, metrics: Metrics) -> Samples:
    return {OBSERVED + name if metrics.is_stage(name) else name: values for name, values in samples.items() if values}


def _distributions(
    tables: Sequence[Columns], samples: Samples, metrics: Metrics
) -> Iterator[tuple[str, Sequence[float], bool]]:
    """Every time, and everything observed. Where a value was both logged and observed, the samples say more."""
    observed = _apart(samples, metrics)
    for name in dict.fromkeys(name for columns in tables for name in columns):
        if metrics[name].is_time and name not in ("cpu_s", "other_ms") and name not in observed:
            values = [value for columns in tables for value in columns.get(name, []) if value is not None]
            yield "step_ms" if name == "time_ms" else name, values, False
    yield from ((name, values, True) for name, values in observed.items())


def _statistics(name: str, values: Sequence[float], observed: bool) -> dict[str, float]:
    """An infinity keeps its place in the order, so that no percentile looks better for it. NaN has no place."""
    ordered = [math.nan] if any(map(math.isnan, values)) else sorted(values)
    return {
        f"{name}_{each}": percentile(ordered, rank) for each, rank in STATISTICS.items() if observed or each != "p50"
    }


def standard_deviation(values: Sequence[float]) -> float:
    """`statistics.stdev` takes seconds for a million values, and raises on an infinity."""
    centre = values[0] + mean([value - values[0] for value in values])  # Exact where all are equal.
    return math.sqrt(sum((value - centre) * (value - centre) for value in values) / (len(values) - 1))


def _not_finite(name: str, values: Sequence[float], what: str) -> list[str]:
    count = sum(not math.isfinite(value) for value in values)
    text = f"{name} was NaN or infinite in {count:,} of {len(values):,} {what}, so figures that need those are absent"
    return [text] if count else []


def _finite(values: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in values.items() if math.isfinite(value)}
