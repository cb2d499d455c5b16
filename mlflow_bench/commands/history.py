"""`mlflow-bench history`: a workload's runs over time."""

from collections.abc import Sequence
from pathlib import Path

import click

from mlflow_bench.analysis.history import Series, series_of
from mlflow_bench.commands import deliver, with_output
from mlflow_bench.errors import Refusal, suggest
from mlflow_bench.limits import percentage
from mlflow_bench.report import comparisons
from mlflow_bench.results.model import PastRun
from mlflow_bench.store.connection import connect
from mlflow_bench.store.reading import past_runs


@click.command("history")
@click.argument("workload")
@click.option("--metric", default="step_ms", show_default=True, help="The metric to follow.")
@click.option("--variant", help="Show only the variant with this name.")
@click.option("--margin", default="2%", show_default=True, help="Do not mark a change that is smaller than this.")
@click.option(
    "--last",
    default=10,
    show_default=True,
    type=click.IntRange(0),
    help="How many of the latest runs to list per series; 0 lists all. Runs with a change are always listed.",
)
@with_output
def command(
    workload: str, metric: str, variant: str | None, margin: str, last: int, form: str | None, output: Path | None
) -> None:
    """Show a metric over time, and mark where it changed.

    It lists a workload's comparable runs in MLflow, with their commits.

    \b
    Example:
        mlflow-bench history pretrain --metric peak_memory_mib --last 20
    """

    found = history(workload, metric, margin, variant)
    deliver(comparisons.of_history(workload, found, last), comparisons.history(found, last), form, output)


def history(workload: str, metric: str, margin: str, variant: str | None) -> list[Series]:
    band = percentage(margin, "margin")
    runs = finished_runs(workload, [metric], variant)
    if found := series_of(runs, metric, band):
        return found
    raise Refusal(f"no run of {workload} has {metric!r}; {suggest(metric, sorted(runs[0].metrics))}")


def finished_runs(workload: str, metrics: Sequence[str], variant: str | None = None) -> list[PastRun]:
    """Newest first. There is at least one."""
    store = connect(create=False)
    tags = {"bench.workload": workload} | ({"bench.variant": variant} if variant else {})
    if runs := list(past_runs(store, tags, metrics)):
        return runs
    others = list(past_runs(store, {"bench.workload": workload} if variant else {}))
    known = [run.name if variant else run.workload for run in others]
    wanted = f"{workload} with the variant {variant!r}" if variant else repr(workload)
    raise Refusal(f"{store.uri} has no finished run of {wanted}; {suggest(variant or workload, known)}")
