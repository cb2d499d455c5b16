"""Limits on metrics, as users write them: `step_ms:5%` against a baseline, and `peak_memory_mib<=8000` outright."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches

from mlflow_bench.errors import Refusal, suggest
from mlflow_bench.record.metrics import BUILT_IN, COMPARED_STATISTICS, Metrics, name_problem, split_statistic
from mlflow_bench.record.settings import Settings

FEWEST_EARLIER = 3  # Runs that it takes to gate against history.
_BUDGET = re.compile(r"([^<>=≤≥]+)(<=?|>=?|≤|≥)([^<>=]+)")
_EXAMPLE = "peak_memory_mib<=8000"


@dataclass(frozen=True)
class Budget:
    """The most, or the least, that a metric may be. With `<` or `>` the bound itself breaks it."""

    metric: str
    relation: str
    bound: float

    def __str__(self) -> str:
        return f"{self.metric}{self.relation}{self.bound:.12g}"

    def keeps(self, value: float) -> bool:
        if value == self.bound:
            return self.relation.endswith("=")
        return value < self.bound if self.relation.startswith("<") else value > self.bound


@dataclass(frozen=True)
class Gate:
    """`thresholds` has the share by which each metric may be worse than the baseline's."""

    thresholds: dict[str, float] = field(default_factory=dict)
    budgets: tuple[Budget, ...] = ()

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys([*self.thresholds, *(each.metric for each in self.budgets)]))


def percentage(text: str, name: str) -> float:
    """`5%` as 0.05. The sign is required: a bare 0.5 could be either."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*", text)
    if not match:
        raise Refusal(f"{name} must be a percentage such as 5%, not {text!r}")
    return float(match[1]) / 100


def parse_gate(text: str | None) -> Gate:
    """`step_ms:5%,peak_memory_mib<=8000`."""
    thresholds, budgets = {}, []
    for part in _parts(text, "gate"):
        metric, colon, threshold = part.rpartition(":")
        if _BUDGET.fullmatch(part):
            budgets.append(_budget(part, "gate"))
        elif colon and metric.strip():
            thresholds[metric.strip()] = percentage(threshold, f"the gate on {metric.strip()}")
        else:
            raise Refusal(
                f"gate got {part!r}; write it as METRIC:PERCENT, such as step_ms:5%, or as a budget in quotes, "
                f"such as '{_EXAMPLE}'"
            )
    return Gate(thresholds, tuple(dict.fromkeys(budgets)))


def parse_within(text: str | None) -> tuple[Budget, ...]:
    """`peak_memory_mib<=8000,ttft_ms_p99<=500`."""
    return tuple(dict.fromkeys(_budget(part, "within") for part in _parts(text, "within")))


def ranking_limits(settings: Settings) -> tuple[Budget, ...]:
    """What the best must keep: `within`, and the gate's budgets, since what fails the gate cannot be recommended."""
    return tuple(dict.fromkeys([*parse_within(settings.within), *parse_gate(settings.gate).budgets]))


def require_direction(names: Iterable[str], metrics: Metrics, purpose: str) -> None:
    """Only a metric that has a better side can be held against a baseline, or ranked by."""
    for name in names:
        if not metrics[name].is_judged:
            known = _known(metrics)
            near = get_close_matches(name.lower(), [each for each in known if metrics[each].is_judged], n=1)
            hint = f'give it a budget ({name}<=N), or declare it with Metric(better="lower") or "higher"'
            if near and name not in known:
                hint = suggest(name, near)
            raise Refusal(f"{name!r} is no time, rate, memory or energy to {purpose}; {hint}")


def refuse_misspelt(names: Iterable[str], metrics: Metrics) -> None:
    """Refuse what neither the harness gives nor a workload may log. Other names are checked after the first round."""
    for name in names:
        base, statistic = split_statistic(name)
        if statistic == "p50" and base == "step_ms":
            raise Refusal(f"there is no metric {name!r}; did you mean 'step_ms_median'?")
        # Keys that are derived for each stage, rank or sensor have no fixed list.
        derived = re.search(r"_tokens_per_s$|_peak_memory_mib$|_power_w$|energy_j(_per_token)?$|/", base)
        if name_problem(base, "value") and not (derived or metrics.is_known(name) or base == "rank_spread_ms"):
            raise Refusal(f"there is no metric {name!r}; {suggest(name, _known(metrics))}")


def _known(metrics: Metrics) -> list[str]:
    known = [*BUILT_IN, *metrics.declared]
    return known + [f"{base}_{each}" for base in known if metrics[base].unit == "ms" for each in COMPARED_STATISTICS]


def _parts(text: str | None, setting: str) -> list[str]:
    parts = [part.strip() for part in re.split("[,;]", text or "") if part.strip()]
    if any(re.fullmatch(r"[\d.]+%?", part) for part in parts[1:]):
        raise Refusal(f"{setting} got {text!r}; a comma separates limits, so write numbers as 8000 or 0.5")
    return parts


def _budget(part: str, setting: str) -> Budget:
    match = _BUDGET.fullmatch(part)
    if not match:
        raise Refusal(f"{setting} got {part!r}; write it in quotes as METRIC<=N or METRIC>=N, such as '{_EXAMPLE}'")
    metric, relation, written = (each.strip() for each in match.groups())
    try:
        bound = float(written.removesuffix("%") if Metrics()[metric].unit == "%" else written)
    except ValueError:
        bound = math.nan
    if not math.isfinite(bound):
        raise Refusal(
            f"{setting} got {part!r}; the limit must be a plain number in the metric's unit, as in {_EXAMPLE}"
        )
    return Budget(metric, {"≤": "<=", "≥": ">="}.get(relation, relation), bound)
