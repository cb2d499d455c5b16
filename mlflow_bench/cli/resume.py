"""`mlflow-bench resume`"""

import click

from mlflow_bench.cli.outcome import run_and_show


@click.command("resume")
@click.argument("benchmark", required=False)
def command(benchmark: str | None) -> int:
    """Go on with an interrupted benchmark: the latest, or one named by its id, folder or run id."""
    from mlflow_bench.actions.resume import resume

    return run_and_show(lambda stop: resume(benchmark, stop))
