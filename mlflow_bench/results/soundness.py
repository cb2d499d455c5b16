"""Whether a figure can be believed, and held against another or against a limit.

Verdicts, gates, history, rankings, `largest` and the leaderboard all ask here. A new kind of problem needs its name
and its test in this file, and its words in `report/words.py`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from mlflow_bench.limits import Budget, ranking_limits
from mlflow_bench.record.metrics import WORK_UNITS, Metrics, samples_needed, split_statistic
from mlflow_bench.record.settings import Settings, role_among

if TYPE_CHECKING:
    from mlflow_bench.results.model import VariantResult

Kind = Literal[
    # Of one run.
    "unfinished",
    "doubt",
    "nan_loss",
    "missing",
    "few_samples",
    "over_limit",
    "over_in_warmup",
    # Of runs that are held against each other.
    "unlike_memory",
    "unlike_energy",
    "unlike_tokens",
    "unknown_work",
    "not_comparable",
    "not_interleaved",
    "unmatched",
    # Of the rounds, or the earlier runs, that an interval needs.
    "one_round",
    "no_shared_round",
    "from_zero",
    "no_baseline",
    "few_earlier",
    "unread_history",
]
_NO_RATIO = ("missing", "unlike_memory", "unlike_energy", "unlike_tokens")
_SIZE = re.compile(
    r"batch|size|len(gth)?$|seq|rows|tokens|samples|examples|items|context|resolution|accum|concurrency|^m?bsz?$"
)
# These cut the same work up in another way, or are times.
_NO_SIZE = re.compile(
    r"chunk|tile|bucket|buffer|group|cache|pool|page|prefetch|workers|threads|sleep|delay|wait|(^|_)ms$|_s$"
)
_AMOUNT = re.compile(r"\d+(\.0|[kmb]|(x\d+)+|e\d+)?", re.IGNORECASE)
_LEAST_GROWTH = 1.25  # Of a step's time. Less may be noise.


@dataclass(frozen=True)
class Problem:
    """`of` names the variant, unless the problem lies between several. `value` is the count or figure at fault."""

    kind: Kind
    detail: str = ""
    of: str = ""
    metric: str = ""
    value: float | None = None

    @property
    def leaves_no_ratio(self) -> bool:
        return self.kind in _NO_RATIO

    @property
    def only_flatters(self) -> bool:
        """Whether it can only make its run look better, so that a run which looks worse is worse."""
        return self.kind in ("doubt", "nan_loss")


def problems(metric: str | None, *runs: VariantResult, same_work: bool = False) -> list[Problem]:
    """Find all that keeps these runs' figures of a metric from winning or passing. With no metric: of any figure.

    `same_work` says that steps of an unknown size may be taken as alike.
    """
    found = [problem for run in runs for problem in _of_one(run, metric)]
    having = [run for run in runs if metric in run.metrics]
    if metric is None or len(having) < 2:
        return found
    meanings, source = shared_meanings(*having), Metrics().source(metric)
    sources = dict.fromkeys(run.memory_source if source == "memory" else run.energy_source for run in having)
    if source and len(sources) > 1:
        kind: Kind = "unlike_memory" if source == "memory" else "unlike_energy"
        found.append(Problem(kind, " and ".join(map(str, sources)), metric=metric))
    # Perplexity, say, depends on the tokenizer.
    if meanings[metric].quality and len({run.provenance.get("quality_digest") for run in having}) > 1:
        found.append(Problem("unlike_tokens", metric=metric))
    if meanings.is_per_step(metric) and not (same_work or work_unit(*having)) and (names := varied_sizes(*having)):
        found.append(Problem("unknown_work", ", ".join(names)))
    return found


def breaches(limits: Iterable[Budget], run: VariantResult, *, in_any_round: bool = False) -> list[Problem]:
    """Find why a run cannot be said to keep these limits. A peak must keep its limit in every round and warm-up."""
    found: list[Problem] = []
    for limit in limits:
        found += _of_one(run, limit.metric)
        held: dict[Kind, str] = {"over_limit": limit.metric}
        if limit.metric == "peak_memory_mib" and limit.relation.startswith("<"):
            held["over_in_warmup"] = "warmup_peak_memory_mib"
        for kind, name in held.items():
            values = [run.metrics[name]] if name in run.metrics else []
            if in_any_round or (run.meanings.is_peak(name) and limit.relation.startswith("<")):
                values += run.by_round(name).values()
            if broken := [value for value in values if not limit.keeps(value)]:
                worst = max(broken, key=lambda value: abs(value - limit.bound))
                found.append(Problem(kind, str(limit), run.name, name, worst))
                break
    return list(dict.fromkeys(found))


def shared_meanings(*runs: VariantResult) -> Metrics:
    """One side may be older than a declaration, or lack a stage."""
    declared = {name: metric for run in runs for name, metric in run.meanings.declared.items()}
    return Metrics(declared, {stage for run in runs for stage in run.stages})


def work_unit(*runs: VariantResult) -> str | None:
    """Find the finest unit in which all of them counted their work."""
    return next((unit for unit in WORK_UNITS if all(run.metrics.get(unit, 0) > 0 for run in runs)), None)


def unequal_work(*runs: VariantResult) -> str | None:
    """Find the unit that a step's figures must be divided by, if the steps are known to differ in work."""
    if not (runs and (unit := work_unit(*runs))):
        return None
    amounts = [run.metrics[unit] for run in runs]
    return None if math.isclose(min(amounts), max(amounts), rel_tol=1e-3) else unit


def sizes(run: VariantResult) -> dict[str, Any]:
    """Pick the parameters that may set how much a step does.

    They are the searched one, and amounts such as 8, 4k or 512x512 that are an axis of the matrix or named like a size.
    """

    def is_size(name: str, value: Any) -> bool:
        if role_among(name, run.params):
            return name.endswith(("nproc", "nnodes"))
        is_amount = _AMOUNT.fullmatch(str(value)) if _SIZE.search(name.lower()) else None
        is_axis = name in run.case and str(value).isdigit()
        return name == run.searched or (bool(is_amount or is_axis) and not _NO_SIZE.search(name.lower()))

    return {name: value for name, value in (run.case | run.params).items() if is_size(name, value)}


def varied_sizes(*runs: VariantResult) -> list[str]:
    own = [sizes(run) for run in runs]
    names = dict.fromkeys(name for each in own for name in each)
    return [name for name in names if len({str(each[name]) for each in own if name in each}) > 1]


def acting_as_sizes(runs: Sequence[VariantResult]) -> list[str]:
    """Find the whole numbers that a sweep varied, and that a step's time grew with: at least as their square root.

    Whatever such a number is called, its smallest value would win a ranking by doing less.
    """
    times: dict[str, list[tuple[int, float]]] = {}
    for run in runs:
        for name, value in run.values.items() if "step_ms" in run.metrics else ():
            if str(value).isdigit() and not (role_among(name, run.params) or _NO_SIZE.search(name.lower())):
                times.setdefault(name, []).append((int(value), run.metrics["step_ms"]))

    def grows(own: list[tuple[int, float]]) -> bool:
        (least, least_ms), (most, most_ms) = min(own), min(own, key=lambda each: (-each[0], each[1]))
        return len(own) > 2 and least > 0 and most_ms > least_ms * max(math.sqrt(most / least), _LEAST_GROWTH)

    return [name for name, own in times.items() if grows(own)]


def ranked_sizes(runs: Sequence[VariantResult]) -> list[str]:
    return list(dict.fromkeys([*varied_sizes(*runs), *acting_as_sizes(runs)]))


def contests(runs: Sequence[VariantResult], metric: str | None, settings: Settings) -> list[list[VariantResult]]:
    """Split ranked rows into the groups that each have a winner. Mostly all rows are one group.

    Where only a step's time orders them, the smallest problem comes first, and that answers nothing.
    """
    if metric != "step_ms" or settings.rank_by:
        return [list(runs)]
    by_case = len({run.case_label for run in runs}) < len(runs) and not ranking_limits(settings)
    names = ranked_sizes(runs)
    groups: dict[object, list[VariantResult]] = {}
    for run in runs:
        size = tuple(str((run.values | sizes(run)).get(name)) for name in names)
        groups.setdefault((run.case_label if by_case else "", size), []).append(run)
    return list(groups.values())


def _of_one(run: VariantResult, metric: str | None) -> Iterator[Problem]:
    if run.status != "finished":
        yield Problem("unfinished", run.status, run.name)
    if run.doubts or run.metrics.get("doubt_count"):
        yield Problem("doubt", next(iter(run.doubts), "see its warnings"), run.name)
    if count := run.metrics.get("nan_count"):
        yield Problem("nan_loss", of=run.name, value=count)
    if metric is None:
        return
    if not math.isfinite(run.metrics.get(metric, math.nan)):
        yield Problem("missing", of=run.name, metric=metric)
    elif (needed := samples_needed(metric)) > 1:
        fewest = run.fewest_samples(split_statistic(metric)[0])
        if fewest and fewest < needed:
            yield Problem("few_samples", str(needed), run.name, metric, fewest)
