"""Stored runs ranked across machines, commits and people. Only runs that did the same work share a board."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

from mlflow_bench.record.metrics import Metrics
from mlflow_bench.record.settings import ROLES, Role
from mlflow_bench.results.model import PastRun

T = TypeVar("T")
MODEL, REVISION, DATA, REPOSITORY = "model", "model_revision", "data_digest", "repository"
# These say how a workload was run, and leave its work the same.
_HOW_IT_RAN = [name for name, role in ROLES.items() if role is Role.SHAPES]


@dataclass(frozen=True)
class Entry:
    """One configuration on one kind of machine at one commit, with its runs, newest first."""

    configuration: dict[str, str]
    runs: list[PastRun]

    def value(self, metric: str) -> float | None:
        """The median, since the best of many runs would reward luck."""
        values = self.values(metric)
        return median(values) if values else None

    @property
    def medians(self) -> dict[str, float]:
        return {name: median(self.values(name)) for name in {name for run in self.runs for name in run.metrics}}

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
    nothing of a third.
    """
    free = {*_HOW_IT_RAN, *across, DATA, REPOSITORY, *([REVISION] if MODEL in across else [])}
    group_of = {_without(run, free): {_without(run, free)} for run in runs}
    for variants in _grouped(((run.benchmark, run.case_label, run.model), run) for run in runs):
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


def boards(groups: Iterable[Sequence[PastRun]], metric: str, *, lower_is_better: bool) -> list[Board]:
    """Of groups of like work, whose runs all have the metric. The largest board is first, and then the newest."""
    found = []
    for group in groups:
        newest_first = sorted(group, key=_newest_first)
        for runs in _grouped((tuple(_basis(run, metric).items()), run) for run in newest_first):
            varied = {*differing([run.traits for run in runs]), *_HOW_IT_RAN}
            entries = _entries(runs, varied)
            entries.sort(key=lambda each: median(each.values(metric)), reverse=not lower_is_better)
            work = {name: value for name, value in runs[0].traits.items() if name not in varied}
            found.append(Board(metric, work | _basis(runs[0], metric), entries))
    return sorted(found, key=lambda each: (-len(each.entries), min(_newest_first(e.runs[0]) for e in each.entries)))


def _newest_first(run: PastRun) -> tuple[float, tuple[int, str, str]]:
    return -run.started_at, run.place_in_benchmark


def _without(run: PastRun, names: Collection[str]) -> frozenset[tuple[str, str]]:
    return frozenset(each for each in run.traits.items() if each[0] not in names)


def _basis(run: PastRun, metric: str) -> dict[str, str]:
    """What must also be equal for this metric's figures to be ranked together."""
    basis = {}
    # A step of twice the tokens is other work, whichever parameter made it so, unless the figure is per token.
    if "token" not in metric and (tokens := run.metrics.get("tokens")):
        basis["tokens per step"] = f"{float(f'{tokens:.2g}'):,.10g}"
    if kind := Metrics().source(metric):
        basis[f"{kind} from"] = (run.memory_source if kind == "memory" else run.energy_source) or "unknown"
    return basis


def _entries(runs: Sequence[PastRun], varied: Collection[str]) -> list[Entry]:
    configurations = [{k: v for k, v in run.traits.items() if k in varied} | run.packages for run in runs]
    # An imported file may not name its machine, and a median over unlike machines would describe none of them.
    keys = [
        (frozenset(own.items()), run.machine or run.benchmark, run.commit, run.dirty)
        for own, run in zip(configurations, runs, strict=True)
    ]
    # Two variants of one benchmark may differ in what is not stored, such as their interpreter.
    counts = Counter((key, run.benchmark) for key, run in zip(keys, runs, strict=True))
    twins = {key for (key, _), count in counts.items() if count > 1}
    entries: dict[Hashable, Entry] = {}
    for key, own, run in zip(keys, configurations, runs, strict=True):
        named = {"variant": run.title} if key in twins else {}
        entries.setdefault((key, *named.values()), Entry(own | named, [])).runs.append(run)
    return list(entries.values())


def _grouped(keyed: Iterable[tuple[Hashable, T]]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for key, each in keyed:
        groups.setdefault(key, []).append(each)
    return list(groups.values())
