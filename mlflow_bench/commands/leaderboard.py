"""`mlflow-bench leaderboard`: ranking what the store holds of one workload."""

import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from mlflow_bench.analysis.leaderboard import MODEL, Board, boards, like_work
from mlflow_bench.analysis.rank import RATES
from mlflow_bench.commands import deliver, with_output
from mlflow_bench.commands.history import finished_runs
from mlflow_bench.errors import Refusal, suggest
from mlflow_bench.limits import parse_within
from mlflow_bench.record.params import normalize
from mlflow_bench.report import leaderboard as layout
from mlflow_bench.report.blocks import WIDTH
from mlflow_bench.results.model import PastRun
from mlflow_bench.results.soundness import shared_meanings


@click.command("leaderboard")
@click.argument("workload")
@click.option(
    "--rank-by", "--rank_by", "--metric", metavar="METRIC", help="By default a rate of tokens or samples, else step_ms."
)
@click.option("--model", metavar="TEXT", help="Only models whose name has this text.")
@click.option("--machine", metavar="TEXT", help="Only runs whose accelerator, CPU or host has this text.")
@click.option("--user", help="Only this person's runs.")
@click.option("--commit", help="Only the commit that begins like this.")
@click.option("--variant", help="Only the variant of this name.")
@click.option("--since", type=click.DateTime(["%Y-%m-%d"]), metavar="YYYY-MM-DD", help="Only runs from this day on.")
@click.option("--where", multiple=True, metavar="NAME=VALUE", help="Only runs with this parameter. It can be repeated.")
@click.option("--within", metavar="LIMITS", help="Only rows that keep limits such as 'peak_memory_mib<=8000'.")
@click.option("--across", multiple=True, metavar="NAME,...", help="Rank runs together that differ in these parameters.")
@click.option("--top", default=10, show_default=True, type=click.IntRange(0), help="Rows per table; 0 is all.")
@with_output
def command(
    workload: str,
    rank_by: str | None,
    across: tuple[str, ...],
    top: int,
    form: str | None,
    output: Path | None,
    **filters: Any,
) -> None:
    """Rank a workload's stored runs across machines, commits and people. Each table has runs of the same work."""
    names = [name for each in across for name in each.split(",") if name.strip()]
    boards = leaderboard(workload, rank_by, Filters(**filters), names)
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else WIDTH
    deliver(layout.of_boards(workload, boards, top or None), layout.blocks(boards, top or None, width), form, output)


@dataclass(frozen=True)
class Filters:
    """`model` and `machine` match a part of the name, and `commit` its beginning. `where` has NAME=VALUE."""

    model: str | None = None
    machine: str | None = None
    user: str | None = None
    commit: str | None = None
    variant: str | None = None
    since: datetime | None = None
    where: Sequence[str] = ()
    within: str | None = None


def leaderboard(workload: str, rank_by: str | None, filters: Filters, across: Sequence[str] = ()) -> list[Board]:
    budgets = parse_within(filters.within)
    runs = finished_runs(workload, [rank_by or "", "peak_memory_mib", *(each.metric for each in budgets)])
    # Before the filters, which must not change what counts as like work.
    groups = like_work(runs, [_as_trait(_parameter(each, runs), runs) for each in across])
    for what, keeps, known in _tests(filters, runs):
        if not (kept := list(filter(keeps, runs))):
            raise Refusal(f"no run of {workload} has {what}; they have {', '.join(sorted(set(map(known, runs)))[:12])}")
        runs = kept
    measured = sorted({name for run in runs for name in run.metrics})
    metric = rank_by or next((name for name in RATES if name in measured), "step_ms")
    for name in (metric, *(each.metric for each in budgets)):
        if name not in measured:
            raise Refusal(f"no run of {workload} has {name!r}; {suggest(name, measured)}")
    if not shared_meanings(*reversed(runs))[metric].is_judged:
        raise Refusal(f"{metric!r} has no better side to rank by; choose a time, a rate, memory or energy")
    wanted = {run.run_id for run in runs if metric in run.metrics}
    groups = [[run for run in group if run.run_id in wanted] for group in groups]
    if not (found := boards(groups, metric, filters.within)):
        raise Refusal(f"no configuration of {workload} stays within {filters.within}; loosen it")
    return found


def _parameter(given: str, runs: Sequence[PastRun]) -> str:
    known = {normalize(name): name for run in runs for name in (*run.params, *run.traits)}
    if normalize(given) not in known:
        raise Refusal(f"no run has the parameter {given!r}; {suggest(given, known.values())}")
    return known[normalize(given)]


def _as_trait(name: str, runs: Sequence[PastRun]) -> str:
    """The workload may have its own name for the model."""
    return MODEL if any(run.model and run.params.get(name) == run.model for run in runs) else name


_Test = tuple[str, Callable[[PastRun], bool], Callable[[PastRun], str]]


def _tests(filters: Filters, runs: Sequence[PastRun]) -> Iterator[_Test]:
    """Each filter in words, whether a run passes it, and what a run has in its place."""
    if model := filters.model:
        yield f"the model {model!r}", lambda run: _has(run.model, model), lambda run: run.model or "none"
    if machine := filters.machine:
        yield (
            f"the machine {machine!r}",
            lambda r: _has(f"{r.machine} {r.provenance.get('host', '')}", machine),
            lambda r: r.machine,
        )
    if user := filters.user:
        yield f"the user {user!r}", lambda run: run.user.lower() == user.lower(), lambda run: run.user or "none"
    if commit := filters.commit:
        yield (
            f"the commit {commit}",
            lambda r: (r.commit or "").startswith(commit.lower()),
            lambda r: (r.commit or "none")[:10],
        )
    if variant := filters.variant:
        yield f"the variant {variant!r}", lambda run: run.name == variant, lambda run: run.name
    if since := filters.since:
        yield f"started since {since:%Y-%m-%d}", lambda run: run.started_at >= since.timestamp(), _day
    for each in filters.where:
        yield _where(each, runs)


def _where(text: str, runs: Sequence[PastRun]) -> _Test:
    given, equals, wanted = (part.strip() for part in text.partition("="))
    if not equals:
        raise Refusal(f"--where got {text!r}; write it as NAME=VALUE, such as batch_size=8")
    name = _parameter(given, runs)

    def value(run: PastRun) -> str:
        return (run.traits | run.params).get(name, "none")

    return f"{name}={wanted}", lambda run: _is_same(value(run), wanted), value


def _is_same(stored: str, wanted: str) -> bool:
    try:
        return float(stored) == float(wanted)
    except ValueError:
        return stored.lower() == wanted.lower()


def _has(text: str, part: str) -> bool:
    return part.lower() in text.lower()


def _day(run: PastRun) -> str:
    return f"{datetime.fromtimestamp(run.started_at):%Y-%m-%d}"
