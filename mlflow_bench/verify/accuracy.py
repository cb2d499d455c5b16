"""Reported times and memory against values that are known another way, and what disturbs a step here."""

import math
from statistics import median

from mlflow_bench.analysis.intervals import paired, smallest_change
from mlflow_bench.results.model import VariantResult
from mlflow_bench.verify.energy import readable_sources
from mlflow_bench.verify.runs import Finding, Runs, Skipped, judged

_TIME_LIMIT = 0.03
_MEMORY_LIMIT = 0.03
_HELD_MIB = 512
_COST_LIMIT = 1.05
_ROUNDS = 6
# Of honest comparisons one in twenty is wrong, so only a far rarer result is held against the machine.
_BIAS_LEVEL = 0.001


def check_times(runs: Runs, name: str, framework: str) -> list[Finding]:
    [variant] = runs.load("timed", framework).variants
    steps = {key: [each or 0.0 for each in column] for key, column in variant.rounds[0].steps.items()}
    own = {"short_ms": steps["own_short_ms"], "long_ms": steps["own_long_ms"]}
    own["time_ms"] = [sum(stages) for stages in zip(*own.values(), strict=True)]
    # The median, since the system may take the CPU away between the two clocks' readings.
    errors = {key: median(a / b for a, b in zip(steps[key], own[key], strict=True)) - 1 for key in own}
    stage = max(errors["short_ms"], errors["long_ms"], key=abs)
    timer = "CUDA events" if (framework, _device(variant)) == ("torch", "cuda") else "a second clock"
    detail = (
        f"on {_device(variant)}, against {timer}: step {errors['time_ms']:+.1%}, stages {stage:+.1%} "
        f"(limit {_TIME_LIMIT:.0%})"
    )
    holds = all(abs(error) <= _TIME_LIMIT for error in errors.values())
    return [judged(name, holds, detail, step_error=errors["time_ms"], stage_error=stage)]


def check_memory(runs: Runs, name: str, framework: str) -> list[Finding]:
    small, large = runs.load("held", framework, vary=f"held_mib=64,{64 + _HELD_MIB}").variants
    if any("peak_memory_mib" not in each.metrics for each in (small, large)):
        return [Finding(name, "failed", "no peak memory was reported")]
    rise_mib = large.metrics["peak_memory_mib"] - small.metrics["peak_memory_mib"]
    detail = (
        f"on {_device(large)}, {_HELD_MIB} MiB more raised the peak ({large.memory_source}) by {rise_mib:.1f} MiB "
        f"(limit {_MEMORY_LIMIT:.0%})"
    )
    holds = abs(rise_mib / _HELD_MIB - 1) <= _MEMORY_LIMIT
    return [judged(name, holds, detail, allocated_mib=_HELD_MIB, reported_mib=rise_mib)]


def _device(variant: VariantResult) -> str:
    return str(variant.params["device"])


def check_probes(runs: Runs, name: str, framework: str, sensors: str) -> list[Finding]:
    """The probes start after the warm-up, so a trial's last warm-up steps are the same work without them.

    A step outlasts the probes' period, so that the median step pays for them too.
    """
    if sensors != "none":
        readable_sources()
    options = {"kernels": 16_000, "warmup": 10, "steps": 8, "rounds": 4, "energy_window": 1}
    [variant] = runs.load("busy", framework, variants="first", sensors=sensors, **options).variants
    if sensors != "none" and not variant.energy_source:
        raise Skipped(f"no sensor was read: {variant.no_energy_reason}")
    without = [median(each.warmup_ms[-8:]) for each in variant.rounds]
    estimate = paired(without, [median(filter(None, each.steps["time_ms"])) for each in variant.rounds])
    assert estimate.interval is not None
    low, high = estimate.interval
    detail = (
        f"a step of {median(without):.0f} ms takes x{estimate.ratio:.3f} ({low:.3f} to {high:.3f}) with the probes "
        f"(limit x{_COST_LIMIT})"
    )
    figures = {"ratio": estimate.ratio, "low": low, "high": high}
    if low <= _COST_LIMIT < high:
        return [Finding(name, "skipped", f"too noisy to tell: {detail}", figures)]
    return [judged(name, high <= _COST_LIMIT, detail, **figures)]


def check_noise(runs: Runs, name: str, framework: str, schedule: str) -> list[Finding]:
    options = {"steps": 20, "warmup": 3, "rounds": _ROUNDS, "sensors": "none", "schedule": schedule}
    result = runs.load("busy", framework, **options)
    estimate = paired(*(list(each.by_round("step_ms").values()) for each in result.variants))
    assert estimate.interval is not None and estimate.p_value is not None and estimate.error is not None
    low, high = estimate.interval
    smallest = math.expm1(smallest_change(estimate.error * math.sqrt(_ROUNDS), _ROUNDS))
    biased = estimate.p_value < _BIAS_LEVEL and abs(estimate.shift) > math.log1p(result.margin)
    meaning = "a difference where there is none" if biased else f"{_ROUNDS} rounds find a change of {smallest:.1%}"
    detail = f"the same code is x{estimate.ratio:.3f} ({low:.3f} to {high:.3f}) of itself; {meaning}"
    return [judged(name, not biased, detail, ratio=estimate.ratio, low=low, high=high, smallest_change=smallest)]
