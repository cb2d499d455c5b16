"""`mlflow-bench history`"""

from pathlib import Path

import click


@click.command("history")
@click.argument("workload")
@click.option("--metric", default="step_ms", show_default=True)
@click.option("--variant", help="Only the variant of this name.")
@click.option("--margin", default="2%", show_default=True, help="A smaller shift is no change point.")
@click.option(
    "--last",
    default=10,
    show_default=True,
    type=click.IntRange(0),
    help="Runs to list per series, besides change points; 0 is all.",
)
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="Also write it as an HTML page.")
def command(workload: str, metric: str, variant: str | None, margin: str, last: int, output: Path | None) -> None:
    """Show a workload's comparable runs over time and commits, with change points."""
    from mlflow_bench.actions.history import history
    from mlflow_bench.report import comparisons, terminal
    from mlflow_bench.results.files import write_text

    found = history(workload, metric, margin, variant)
    terminal.show(comparisons.history(found, last))
    if output:
        from mlflow_bench.report.html import render_history

        click.echo(f"Wrote {write_text(output, render_history(workload, found))}")
