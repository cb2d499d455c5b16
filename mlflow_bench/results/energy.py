"""One trial's energy metrics, from its meters' reports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

Report = Mapping[str, Any]


@dataclass(frozen=True)
class EnergySummary:
    """Either `source`, the text of the `bench.energy` tag, or `reason`, why there is no total.

    With a reason, `metrics` may still hold the `sensor/` keys of sensors that worked.
    """

    metrics: dict[str, float]
    source: str | None
    reason: str | None


@dataclass(frozen=True)
class _Pass:
    """One pass of a window's work, over all nodes. `busy_s` is the mean over the GPUs."""

    energy_j: float
    time_s: float
    busy_s: float | None

    def less(self, other: _Pass) -> _Pass:
        busy_s = None if self.busy_s is None or other.busy_s is None else self.busy_s - other.busy_s
        return _Pass(self.energy_j - other.energy_j, self.time_s - other.time_s, busy_s)


def energy_summary(reports: Sequence[Report], *, tokens_per_step: float | None = None) -> EnergySummary:
    """`reports` has one report for each node. `tokens_per_step` is over all ranks."""
    nodes = [{window["label"]: window for window in report["windows"]} for report in reports]
    metrics = _by_sensor(reports, nodes)
    if reason := next((report["reason"] for report in reports if report["reason"]), None):
        return EnergySummary(metrics, None, reason)
    passes = {
        label: _one_pass(reports, [windows[label] for windows in nodes])
        for label in (nodes[0] if nodes else ())
        if all(label in windows for windows in nodes)
    }
    if not passes:
        return EnergySummary(metrics, None, "the trial gave no sustained window")

    stages = {}
    for label, own in passes.items():
        if (minus := nodes[0][label]["minus"]) is not None:
            if minus not in passes:
                continue
            own = own.less(passes[minus])
        # A difference that is not positive is smaller than the noise of its two loops.
        if own.energy_j > 0 and own.time_s > 0:
            metrics |= _keys(label, own, tokens_per_step)
            stages[label] = own.energy_j
    step_j = stages.pop("step", None)
    if step_j is not None and stages and len(stages) == len(passes) - 1:
        metrics["energy_remainder_j"] = step_j - sum(stages.values())
    idle_w = [report["idle_w"].get(key) for report in reports for key in report["counted"]]
    if None not in idle_w:
        metrics["idle_power_w"] = sum(idle_w)
    return EnergySummary(metrics, " + ".join(sorted({label for r in reports for label in r["labels"]})), None)


def _one_pass(reports: Sequence[Report], windows: Sequence[Report]) -> _Pass:
    times_s = [window["length_s"] / window["count"] for window in windows]
    energy_j = sum(
        window["power_w"][key] * time_s
        for report, window, time_s in zip(reports, windows, times_s, strict=True)
        for key in report["counted"]
    )
    percents = [window["utilization_percent"] for window in windows]
    if None in percents:
        return _Pass(energy_j, fmean(times_s), None)
    share = fmean(percents, weights=[window["gpus"] for window in windows]) / 100
    return _Pass(energy_j, fmean(times_s), share * fmean(times_s))


def _keys(label: str, one: _Pass, tokens_per_step: float | None) -> dict[str, float]:
    prefix = "" if label == "step" else f"{label}_"
    keys = {
        f"{prefix}energy_j" if prefix else "energy_j_per_step": one.energy_j,
        f"{prefix}power_w": one.energy_j / one.time_s,
    }
    if tokens_per_step:
        keys[f"{prefix}energy_j_per_token"] = one.energy_j / tokens_per_step
    if one.busy_s is not None:
        keys[f"{prefix}gpu_utilization_percent"] = min(max(100 * one.busy_s / one.time_s, 0.0), 100.0)
    return keys


def _by_sensor(reports: Sequence[Report], nodes: Sequence[Mapping[str, Report]]) -> dict[str, float]:
    metrics = {}
    for node, (report, windows) in enumerate(zip(reports, nodes, strict=True)):
        if (step := windows.get("step")) is None:
            continue
        for key, power_w in step["power_w"].items():
            prefix = f"sensor/node{node}_{key}" if len(reports) > 1 else f"sensor/{key}"
            metrics[f"{prefix}_power_w"] = power_w
            metrics[f"{prefix}_energy_j_per_step"] = power_w * step["length_s"] / step["count"]
            if key in report["idle_w"]:
                metrics[f"{prefix}_idle_power_w"] = report["idle_w"][key]
    return metrics
