"""`mlflow-bench import`: logging result files to MLflow."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from mlflow_bench.commands.sources import load_path
from mlflow_bench.commands.sync import deliver
from mlflow_bench.results.layout import Layout
from mlflow_bench.store.connection import connect
from mlflow_bench.store.upload import Delivery, Upload
from mlflow_bench.temporary import TemporaryFolder


@click.command("import")
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
def command(paths: tuple[Path, ...]) -> None:
    """Log result files to MLflow.

    It reads mlflow-bench's own result files and benchmark folders, and the JSON of llama-bench, `vllm bench serve`,
    AIPerf and the scripts in docs/results.md. Importing a file again adds no second run.

    \b
    Example:
        mlflow-bench import result.json
    """

    for path, delivery in import_paths(paths):
        click.echo(f"{path}: {'imported as' if delivery.is_new else 'already there as'} {delivery.link}")


def import_paths(paths: Sequence[Path]) -> Iterator[tuple[Path, Delivery]]:
    """A bad file is refused before any is logged."""
    results = [load_path(path) for path in paths]
    store = connect()
    for path, result in zip(paths, results, strict=True):
        if Layout(path).journal.is_file():
            yield path, deliver(Layout(path), store.uri)
            continue
        if result.excerpt:  # Under its benchmark's id it would pass for the whole.
            result = result.model_copy(update={"id": Path(result.file_name).stem})
        with TemporaryFolder() as scratch:
            yield path, Upload(Layout(scratch), store.uri).finish(result)
