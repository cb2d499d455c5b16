"""One module for each command, and the flow that those which run benchmarks share."""

from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from mlflow_bench.report.blocks import Block
    from mlflow_bench.report.output import Document


class Exit(IntEnum):
    DONE = 0
    TRIAL_FAILED = 1
    BAD_INPUT = 2
    GATE_FAILED = 3
    INTERRUPTED = 130


def with_output(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options `--output` and `--format`, which `deliver` takes."""
    path = click.Path(dir_okay=False, path_type=Path)
    forms = click.Choice(["terminal", "markdown", "html", "csv", "json"], case_sensitive=False)
    command = click.option("--output", type=path, help="Also write it to a .md, .html, .csv or .json file.")(command)
    return click.option("--format", "form", type=forms, help="By default that of the name of --output.")(command)


def deliver(document: "Document", summary: "list[Block]", form: str | None, output: Path | None) -> None:
    """Show the summary, and write the document to `output`. A format without a file is printed in its place."""
    from mlflow_bench.report import terminal
    from mlflow_bench.report.output import render, write

    form = None if form == "terminal" else form
    if form and not output:
        click.echo(render(document, form), nl=False)
        return
    terminal.show(summary)
    if output:
        click.echo(f"Wrote {write(document, output, form)}")
