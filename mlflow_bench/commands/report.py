"""`mlflow-bench report`"""

from pathlib import Path

import click

from mlflow_bench.commands import deliver
from mlflow_bench.commands.sources import load_one
from mlflow_bench.report import document, html


@click.command("report")
@click.argument("source")
@click.option(
    "--output",
    default="report.html",
    show_default=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write. A name that ends in .md gives Markdown for a pull request.",
)
def command(source: str, output: Path) -> None:
    """Write a benchmark's report, as HTML or Markdown.

    SOURCE is a run id, an MLflow link, a result file or a benchmark's folder.

    \b
    Example:
        mlflow-bench report result.json --output comment.md
    """

    result = load_one(source)
    deliver(html.of_result(result), document.summary(result), None, output)
