"""`mlflow-bench sync`: delivering the benchmarks that MLflow does not have yet."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import click

from mlflow_bench.commands import Exit
from mlflow_bench.commands.cluster import gather
from mlflow_bench.commands.sources import all_local, find_local, load_path
from mlflow_bench.errors import Refusal
from mlflow_bench.results.journal import Busy, Journal, lock
from mlflow_bench.results.layout import Layout
from mlflow_bench.store.destination import destination_of, is_pending
from mlflow_bench.store.errors import Unreachable
from mlflow_bench.store.upload import Delivery, Upload
from mlflow_bench.temporary import TemporaryFolder, sweep

_PAUSES_S = (1, 3)


@click.command("sync")
@click.argument("benchmarks", nargs=-1)
@click.option(
    "--to",
    metavar="URI",
    help="The MLflow store. By default it is MLFLOW_TRACKING_URI, or else the one that the benchmark started with.",
)
def command(benchmarks: tuple[str, ...], to: str | None) -> int:
    """Upload benchmarks that are not in MLflow yet.

    Use it after --offline, or after the server was down. To upload only some, give their ids or folders.

    \b
    Example:
        mlflow-bench sync --to http://127.0.0.1:5000
    """

    failed = seen = False
    for layout, outcome in sync(benchmarks, to):
        seen = True
        if isinstance(outcome, Busy):
            click.echo(f"{layout.folder.name}: still running")
        elif isinstance(outcome, Refusal):
            failed = True
            click.echo(f"error: {layout.folder.name} is still pending: {outcome}; then run sync again", err=True)
        else:
            state = "delivered" if outcome.is_new else "already there"
            click.echo(f"{layout.folder.name} ({outcome.result.status}): {state}, {outcome.link}")
    if not seen:
        click.echo("Nothing is pending.")
    return Exit.BAD_INPUT if failed else Exit.DONE


@dataclass(frozen=True)
class _ReadOnlyLayout(Layout):
    """The files that an upload writes go to `scratch`."""

    scratch: Path

    @property
    def derived(self) -> Path:
        return self.scratch


def sync(references: Sequence[str], uri: str | None) -> Iterator[tuple[Layout, Delivery | Refusal]]:
    """Those named, or else all that are pending. One that fails does not hold up the others."""
    sweep()
    away: dict[str | None, Refusal] = {}
    for layout in [find_local(each) for each in references] or filter(is_pending, all_local()):
        target = None
        try:
            if _is_writable(layout):
                gather(layout)
            target = destination_of(layout).choose_uri(uri)
            yield layout, away.get(target) or deliver(layout, target, patience_s=10, retry=True)
        except Refusal as refusal:
            if isinstance(refusal, Unreachable):
                away[target] = refusal
            yield layout, refusal


def deliver(layout: Layout, uri: str | None = None, *, patience_s: float = 30, retry: bool = False) -> Delivery:
    """Send a benchmark whose journal is closed. On a `Refusal` it stays pending."""
    with _locked(layout) as layout:
        result = load_path(layout.folder)
        for pause_s in _PAUSES_S if retry else ():
            with suppress(Unreachable):
                return Upload(layout, uri, patience_s=patience_s).finish(result)
            time.sleep(pause_s)
        return Upload(layout, uri, patience_s=patience_s).finish(result)


def _is_writable(layout: Layout) -> bool:
    return os.access(layout.folder, os.W_OK) and os.access(layout.journal, os.W_OK)


@contextmanager
def _locked(layout: Layout) -> Iterator[Layout]:
    if _is_writable(layout):
        with closing(Journal(layout.journal)):
            yield layout
    else:
        with layout.journal.open("rb") as file, TemporaryFolder() as scratch:
            lock(file.fileno(), layout.journal)
            yield _ReadOnlyLayout(layout.folder, scratch)
