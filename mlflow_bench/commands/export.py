"""`mlflow-bench export`: runs as result files or CSV."""

import os
from collections.abc import Sequence
from pathlib import Path

import click

from mlflow_bench.commands.sources import load
from mlflow_bench.errors import Refusal
from mlflow_bench.report.output import Document, rows_of_results, write
from mlflow_bench.results.layout import write_text


@click.command("export")
@click.argument("sources", nargs=-1, required=True)
@click.option(
    "--output",
    required=True,
    help="A .csv file (a row per variant), a .json file (one run) or a folder (a file per run).",
)
def command(sources: tuple[str, ...], output: str) -> None:
    """Write runs as JSON result files or as CSV.

    Give each source as a run id, an MLflow link or a result file.

    \b
    Example:
        mlflow-bench export RUN_A RUN_B --output results.csv
    """

    for path in export(sources, output):
        click.echo(f"Wrote {path}")


def export(references: Sequence[str], output: str) -> list[Path]:
    results = [result for each in references for result in load(each)]
    path = Path(output).expanduser()
    if path.suffix.lower() == ".csv":
        return [write(Document("Runs", list, lambda: rows_of_results(results)), path)]
    if path.suffix.lower() == ".json":
        if len(results) > 1:
            raise Refusal(f"{output} can hold one run, and there are {len(results)}; give a folder or a .csv file")
        return [write_text(path, results[0].to_json())]
    if path.suffix and not (path.is_dir() or output.endswith(os.sep)):
        raise Refusal(f"cannot export as {path.suffix}; give a .json file, a .csv file, or a folder")
    return [write_text(path / result.file_name, result.to_json()) for result in results]
