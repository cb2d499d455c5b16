"""What a metric is: its unit, which way is better, how it merges, and which names a workload may use."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal, get_args

Better = Literal["lower", "higher", "neither"]
Merge = Literal["mean", "slowest", "sum", "rate"]


@dataclass(frozen=True, kw_only=True)
class Metric:
    """What a workload says about a value that it logs. What it leaves out follows from the name's ending.

    Attributes:
        unit: As it is written after a number, such as `ms`.
        better: `lower`, `higher`, or `neither` for a value that gets no verdict.
        headline: It is in every summary and ranking, and a variant that is worse on it is never `better` overall.
        merge: How several values become one.
            `mean`: always the mean.
            `slowest`: the largest of the ranks' values, and otherwise the mean. This is for times.
            `sum`: added up within a step and over ranks, and reported per step. This is for work and counts.
            `rate`: total work over total time, over ranks, steps and rounds.
        quality: It scores what was computed, so it is recorded in one round and has no noise. The verdict states it.
        explains: It is a row of every summary, as it tells why a headline differs, but it decides nothing.
        breaks_ties: It orders the rows of a ranking that cannot be told from the best.
        limit: The bound that the workload holds its values to. Rankings always show it, and plots draw the bound.
    """

    unit: str | None = None
    better: Better | None = None
    headline: bool | None = None
    merge: Merge | None = None
    quality: bool | None = None
    explains: bool | None = None
    breaks_ties: bool | None = None
    limit: float | None = None

    def __post_init__(self) -> None:
        switch = (True, False)
        allowed = {"better": get_args(Better), "merge": get_args(Merge), "headline": switch, "quality": switch}
        for name, choices in allowed.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise ValueError(f"a Metric's {name} cannot be {value!r}; choose from {', '.join(map(str, choices))}")

    def over(self, defaults: Metric) -> Metric:
        return _over(self, defaults)

    @property
    def is_judged(self) -> bool:
        return self.better in ("lower", "higher")

    @property
    def is_time(self) -> bool:
        return self.unit in ("ms", "s")

    @property
    def is_memory(self) -> bool:
        return self.unit == "MiB"

    @property
    def is_energy(self) -> bool:
        return self.unit in ("J", "W")


@cache
def _over(metric: Metric, defaults: Metric) -> Metric:
    return replace(defaults, **{name: value for name, value in vars(metric).items() if value is not None})


_PLAIN = Metric(unit="", better="neither", headline=False, merge="mean")
_WORK = Metric(merge="sum")
_ENERGY = Metric(unit="J", better="lower")
_HEADLINE = Metric(headline=True)
_NO_VERDICT = Metric(better="neither", headline=False)
# The first ending that fits gives a metric's defaults.
_ENDINGS = {
    "_per_ms": Metric(unit="/ms", better="higher", merge="rate"),
    "_per_mib": Metric(unit="/MiB", better="higher"),
    "_per_j": Metric(unit="/J", better="higher"),
    "_ms": Metric(unit="ms", better="lower", headline=True, merge="slowest"),
    "_per_s": Metric(unit="/s", better="higher", merge="rate"),
    "_s": Metric(unit="s", better="lower", merge="slowest"),
    "_mib": Metric(unit="MiB", better="lower"),
    "_j": _ENERGY,
    "_j_per_step": _ENERGY,
    "_j_per_token": _ENERGY,
    "power_w": Metric(unit="W"),
    "_percent": Metric(unit="%"),
    "_tokens": _WORK,
    "/tokens": _WORK,
    "mfu": Metric(better="higher"),
}
# The harness's own metrics, as far as their endings do not describe them.
BUILT_IN = {
    "step_ms": _HEADLINE,
    "tokens_per_s": _HEADLINE,
    "peak_memory_mib": _HEADLINE,
    "energy_j_per_step": _HEADLINE,
    "energy_j_per_token": _HEADLINE,
    "cost_per_million_tokens": Metric(better="lower", headline=True),
    "tokens": _WORK,
    "flops": _WORK,
    "samples": _WORK,
    "samples_per_s": Metric(),
    "padding_percent": Metric(),
    "other_ms": Metric(headline=False),
    "warmup_peak_memory_mib": Metric(),
    "tflops_per_s": Metric(),
    "mfu": Metric(merge="rate"),
    "peak_rss_mib": Metric(),
    "peak_reserved_mib": Metric(),
    "cpu_s": Metric(better="neither", merge="sum"),
    "cpu_s_per_step": Metric(unit="s", better="lower"),
    "warmup_s": Metric(),
    "rank_spread_ms": _NO_VERDICT,
    "power_w": Metric(),
    "idle_power_w": Metric(),
    "energy_remainder_j": _NO_VERDICT,
    "estimated_energy_j_per_step": Metric(),
    "estimated_energy_j_per_token": Metric(),
    "final_loss": Metric(),
    "nan_count": Metric(),
    "doubt_count": Metric(),
}
# Names that a workload may also give a meaning of its own.
_OPEN = ("samples", "samples_per_s", "padding_percent", "other_ms")
# The units of work, the finest first. Each has a rate, `<unit>_per_s`.
WORK_UNITS = ("tokens", "samples")
# One part of a figure, or one that another tool took in its own way.
_DETAIL = re.compile(r"(rank|sensor|script)/.*")
# Where observed values go if a stage has their name.
OBSERVED = "observed/"

# Each statistic of a distribution that a round has, with its percentile.
STATISTICS = {"min": 0, "median": 50, "p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}
COMPARED_STATISTICS = ("median", "p90", "p95", "p99")


def split_statistic(key: str) -> tuple[str, str | None]:
    """`step_ms_p99` as `step_ms` and `p99`."""
    base, _, statistic = key.rpartition("_")
    return (base, statistic) if base and (statistic in STATISTICS or statistic == "sd") else (key, None)


def samples_needed(key: str) -> int:
    """In each round. With fewer, a high percentile is only the maximum."""
    rank = STATISTICS.get(split_statistic(key)[1] or "", 0)
    return 100 // (100 - rank) if 50 < rank < 100 else 1


@dataclass(frozen=True)
class Metrics:
    """The meaning of every key of one workload: `Metrics()["step_ms_p99"].better` is `lower`."""

    declared: Mapping[str, Metric] = field(default_factory=dict)
    stages: Collection[str] = ()

    def __getitem__(self, key: str) -> Metric:
        base, statistic = split_statistic(key)
        if statistic:
            own = _NO_VERDICT if statistic == "sd" else Metric(headline=False, explains=False)
            metric = replace(own.over(self[base]), breaks_ties=None)
        elif self.is_stage(key):
            # Work may move between stages, so only their sum, the step, decides.
            metric = replace(_defaults(key), headline=False)
        else:
            metric = _defaults(key)
        return self.declared[key].over(metric) if key in self.declared else metric

    @property
    def is_under_load(self) -> bool:
        """Whether a step is only a slice of overlapping work, so that its rate counts and its time does not."""
        return not self["step_ms"].headline

    def is_stage(self, key: str) -> bool:
        return key.endswith("_ms") and key.removesuffix("_ms") in self.stages

    def is_peak(self, key: str) -> bool:
        """Whether it is the highest of the rounds, and not their mean."""
        return key.endswith(("peak_memory_mib", "peak_rss_mib", "peak_reserved_mib"))

    def is_per_step(self, key: str) -> bool:
        """Whether it grows with the work that a step does."""
        base = split_statistic(key)[0]
        of_stage = self.is_stage(base) or base.removesuffix("_energy_j") in self.stages
        return of_stage or base in ("step_ms", "other_ms") or base.endswith("_per_step")

    def is_known(self, key: str) -> bool:
        """Whether the harness or the workload defines it, measured or not."""
        base, statistic = split_statistic(key)
        return key in BUILT_IN or key in self.declared or base in self.declared or bool(statistic and base == "step_ms")

    def is_summarized(self, key: str) -> bool:
        """Whether a summary shows it: the headlines, and what explains them."""
        if self[key].headline or self[key].quality or self[key].explains:
            return True
        if key in ("step_ms", "step_ms_median", "first_step_s", "estimated_energy_j_per_step"):
            return not self.is_under_load
        return self[key].is_judged and key.endswith(("_ms", "_energy_j"))

    def timer(self, rate: str) -> str:
        """The series of times that a rate is over: that of the stage that it is named after, or else the step's."""
        named = [stage for stage in self.stages if rate.startswith(f"{stage}_") and rate != f"{stage}_per_s"]
        return f"{max(named, key=len)}_ms" if named and rate not in BUILT_IN else "time_ms"

    def source(self, key: str) -> Literal["memory", "energy"] | None:
        """The kind of instrument that it depends on. Figures from unlike instruments are not compared."""
        if key.endswith(("peak_memory_mib", "peak_reserved_mib")):
            return "memory"
        return "energy" if _defaults(key).is_energy and not key.startswith("estimated_") else None


@cache
def _defaults(key: str) -> Metric:
    metric = next((each for ending, each in _ENDINGS.items() if key.endswith(ending)), _PLAIN).over(_PLAIN)
    if key.startswith(OBSERVED):
        return replace(metric, headline=False)
    return (_NO_VERDICT if _DETAIL.fullmatch(key) else BUILT_IN.get(key, metric)).over(metric)


_WORD = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
# What MLflow takes as a key. It also reads a key as a path, so no part of one is empty or begins with a dot.
_KEY = re.compile(r"(?=.{1,200}\Z)\w[\w.\- :]*(/\w[\w.\- :]*)*(?<! )")
_FOLDERS = re.compile(r"(step|round|system|best|ratio|rank|sensor|script|observed)/.*")
_STAGES = {"step", "time", "ttft", "tpot", "untimed", "rank_spread", "energy", "peak", "idle", "estimated"}
_TAGS = {"schema", "id", "role", "workload", "variant", "case", "status", "reason", "verdict", "gate", "warnings"}
_TAGS |= {"fingerprint", "memory", "energy", "uploaded"}
_DERIVED = re.compile(
    r"(step|time|rank_spread)_ms|(.+_)?tokens_per_s|(.+_)?peak_(memory|rss|reserved)_mib|final_loss|nan_count|mfu|_at"
    r"|tflops_per_s|cpu_s(_per_step)?|(.+_)?energy_j(_per_(step|token))?|(.+_)?power_w|.+_(sd|median|min|max|p\d\d)"
)
Use = Literal["value", "external", "stage", "fact", "other"]


@cache
def name_problem(name: str, use: Use) -> str | None:
    """Why a workload cannot use a name, if so: MLflow would not take it, or a key of the harness would collide."""
    if use in ("fact", "other"):
        if not (isinstance(name, str) and _WORD.fullmatch(name)):
            return f"{name!r} cannot be logged; use a letter, then up to 63 letters, digits or underscores"
        taken = use == "fact" and name in _TAGS
        return f"a fact named {name!r} would replace the harness's own tag bench.{name}; rename it" if taken else None
    if not (isinstance(name, str) and _KEY.fullmatch(name)):
        return f"{name!r} cannot be logged; use up to 200 letters, digits, spaces and _ - . : /, as in train/loss"
    lowered = name.lower()
    collides = lowered in _STAGES if use == "stage" else use == "value" and _DERIVED.fullmatch(lowered)
    if collides or _FOLDERS.fullmatch(lowered):
        return f"a {use} named {name!r} would collide with a key that the harness derives; rename it"
    return None


def declaration_problem(name: str, metric: object) -> str | None:
    if not isinstance(metric, Metric):
        return f'metrics[{name!r}] must be a Metric, such as Metric(better="lower"), not {metric!r}'
    if name in BUILT_IN and name not in _OPEN and metric != Metric(headline=metric.headline):
        return f"{name} is the harness's own metric; only its headline can be set"
    if isinstance(name, str) and _KEY.fullmatch(name):
        return None
    return name_problem(name, "value")
