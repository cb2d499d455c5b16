"""Stored runs ranked across machines, commits and people. Only runs that did the same work share a board."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

from mlflow_bench.analysis.rank import ranked
from mlflow_bench.record.metrics import Metrics
from mlflow_bench.record.params import case_label
from mlflow_bench.record.settings import ROLES, Role, Settings
from mlflow_bench.results.model import PastRun, Ranked, Result
from mlflow_bench.results.soundness import acting_as_sizes, problems, sizes, work_unit

T = TypeVar("T")
MODEL, REVISION, DATA, REPOSITORY = "model", "model_revision", "data_digest", "repository"
# These say how a workload was run, and leave its work the same.
_HOW_IT_RAN = [name for name, role in ROLES.items() if role is Role.SHAPES]


@dataclass(frozen=True)
class Entry:
    """One configuration on one kind of machine at one commit, with its runs, newest first.

    `typical` has their medians, since the best of many runs would reward luck, and their highest peaks.
    """

    configuration: dict[str, str]
    runs: list[PastRun]
    typical: PastRun
    row: Ranked

    def values(self, metric: str) -> list[float]:
        return [run.metrics[metric] for run in self.runs if metric in run.metrics]


@dataclass(frozen=True)
class Board:
    """`work` is what all its entries have in common. They are in order, best first."""

    metric: str
    work: dict[str, str]
    entries: list[Entry]


def differing(rows: Sequence[Mapping[str, str]]) -> list[str]:
    """The names whose value is not the same in all rows. Being absent is a value too."""
    names = dict.fromkeys(name for row in rows for name in row)
    return [name for name in names if len({row.get(name) for row in rows}) > 1]


def like_work(runs: Sequence[PastRun], across: Collection[str] = ()) -> list[list[PastRun]]:
    """Groups of runs that may be ranked together: they have the same traits, or a benchmark has compared them.

    A comparison joins only the configurations that it had. That two commands were once variants of each other says
    nothing of a third. Named variants may each spell their model in their own way, but `vary` means other models.
    """
    free = {*_HOW_IT_RAN, *across, DATA, REPOSITORY, *([REVISION] if MODEL in across else [])}
    group_of = {_without(run, free): {_without(run, free)} for run in runs}
    varied = {id(run) for run in runs if run.model in map(run.params.get, run.values)}
    for variants in _grouped(((r.benchmark, r.case_label, r.model if id(r) in varied else ""), r) for r in runs):
        groups = {id(own): own for own in (group_of[_without(run, free)] for run in variants)}
        joined, *others = sorted(groups.values(), key=len, reverse=True)
        for other in others:
            joined |= other
            group_of |= dict.fromkeys(other, joined)
    found = []
    for own in _grouped((id(group_of[_without(run, free)]), run) for run in runs):
        names = [name for name in _hidden_differences(own) if name not in across]
        found += _grouped((tuple(map(run.traits.get, names)), run) for run in own)
    return found


def _hidden_differences(runs: Sequence[PastRun]) -> Iterator[str]:
    """What shows that runs with like parameters did other work all the same."""
    # The digest also follows from the batch's size and the steps, so it tells only among equal parameters.
    repeats = _grouped((_without(run, (DATA, REPOSITORY)), run.traits.get(DATA)) for run in runs)
    if any(len(set(digests)) > 1 for digests in repeats):
        yield DATA
    # Many repositories have a train.py.
    if len({run.traits[REPOSITORY] for run in runs if REPOSITORY in run.traits}) > 1:
        yield REPOSITORY


def boards(groups: Iterable[Sequence[PastRun]], metric: str, within: str | None = None) -> list[Board]:
    """Rank groups of like work, whose runs all have the metric. The largest board is first, and then the newest.

    A row that breaks a limit of `within` is left out. One that is unsound stays, after the others.
    """
    found = []
    for group in groups:
        newest_first, grown = sorted(group, key=_newest_first), acting_as_sizes(group)
        for runs in _grouped((tuple(_basis(run, metric, grown).items()), run) for run in newest_first):
            varied = {*differing([run.traits for run in runs]), *_HOW_IT_RAN}
            work = {name: value for name, value in runs[0].traits.items() if name not in varied}
            entries = _entries(runs, varied, Settings(rank_by=metric, within=within))
            kept = [e for e in entries if not any(p.kind in ("over_limit", "over_in_warmup") for p in e.row.problems)]
            found += [Board(metric, work | _basis(runs[0], metric, grown), kept)] if kept else []
    return sorted(found, key=lambda each: (-len(each.entries), min(_newest_first(e.runs[0]) for e in each.entries)))


def _newest_first(run: PastRun) -> tuple[float, tuple[int, str, str]]:
    return -run.started_at, run.place_in_benchmark


def _without(run: PastRun, names: Collection[str]) -> frozenset[tuple[str, str]]:
    return frozenset(each for each in run.traits.items() if each[0] not in names)


def _basis(run: PastRun, metric: str, grown: Collection[str]) -> dict[str, str]:
    """What must also be equal for this metric's figures to be ranked together. `grown` act as sizes."""
    basis = {}
    # A step of twice the work is other work, whichever parameter made it so, unless the figure is per unit.
    unit, per_step = work_unit(run), run.meanings.is_per_step(metric)
    if unit and (per_step or not (unit.removesuffix("s") in metric or run.meanings.is_under_load)):
        basis[f"{unit} per step"] = f"{float(f'{run.metrics[unit]:.2g}'):,.10g}"
    elif per_step:
        known = {name: run.traits[name] for name in sorted({*sizes(run), *grown}) if name in run.traits}
        basis["work per step"] = f"unknown ({case_label(known)})"
    if kind := Metrics().source(metric):
        basis[f"{kind} from"] = (run.memory_source if kind == "memory" else run.energy_source) or "unknown"
    return basis


def _entries(runs: Sequence[PastRun], varied: Collection[str], settings: Settings) -> list[Entry]:
    configurations = [{k: v for k, v in run.traits.items() if k in varied} | run.packages for run in runs]
    # An imported file may not name its machine, and a median over unlike machines would describe none of them.
    keys = [
        (frozenset(own.items()), run.machine or run.benchmark, run.commit, run.dirty, not problems(None, run))
        for own, run in zip(configurations, runs, strict=True)
    ]
    # Two variants of one benchmark may differ in what is not stored, such as their interpreter.
    counts = Counter((key, run.benchmark) for key, run in zip(keys, runs, strict=True))
    twins = {key for (key, _), count in counts.items() if count > 1}
    rows: dict[Hashable, tuple[dict[str, str], list[PastRun]]] = {}
    for key, own, run in zip(keys, configurations, runs, strict=True):
        named = {"variant": run.title} if key in twins else {}
        rows.setdefault((key, *named.values()), (own | named, []))[1].append(run)
    by_name = {str(number): row for number, row in enumerate(rows.values())}
    typical = {name: _typical(name, own) for name, (_, own) in by_name.items()}
    board = Result(id="", workload="", status="finished", settings=settings, variants=list(typical.values()))
    return [Entry(*by_name[row.name], typical[row.name], row) for row in ranked(board).ranking]


def _typical(name: str, runs: Sequence[PastRun]) -> PastRun:
    figures: dict[str, list[float]] = {}
    for run in runs:
        for metric, value in run.metrics.items():
            figures.setdefault(metric, []).append(value)
    metrics = {metric: (max if Metrics().is_peak(metric) else median)(own) for metric, own in figures.items()}
    differs = any(run.output_differs for run in runs)
    return runs[0].model_copy(update={"name": name, "metrics": metrics, "output_differs": differs})


def _grouped(keyed: Iterable[tuple[Hashable, T]]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for key, each in keyed:
        groups.setdefault(key, []).append(each)
    return list(groups.values())
