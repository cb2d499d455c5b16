"""`mlflow-bench export`"""

import click


@click.command("export")
@click.argument("sources", nargs=-1, required=True)
@click.option(
    "--output",
    required=True,
    help="A .csv file (a row per variant), a .json file (one run) or a folder (a file per run).",
)
def command(sources: tuple[str, ...], output: str) -> None:
    """Write runs (ids, MLflow links or result files) as result files or CSV."""
    from mlflow_bench.actions.export import export

    for path in export(sources, output):
        click.echo(f"Wrote {path}")
