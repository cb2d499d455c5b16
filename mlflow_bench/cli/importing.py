"""`mlflow-bench import`"""

from pathlib import Path

import click


@click.command("import")
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
def command(paths: tuple[Path, ...]) -> None:
    """Log result files (ours or a script's) or benchmarks' folders to MLflow, each only once."""
    from mlflow_bench.actions.publish import import_paths

    for path, link, is_new in import_paths(paths):
        click.echo(f"{path}: {'imported as' if is_new else 'already there as'} {link}")
