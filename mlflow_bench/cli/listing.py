"""`mlflow-bench list`"""

import click


@click.command("list")
@click.argument("workload", required=False)
def command(workload: str | None) -> None:
    """List the workloads, or one workload's parameters and defaults."""
    if workload:
        show_workload(workload)
        return
    from mlflow_bench.actions.catalog import installed_workloads

    rows = [(each.name, each.problem or each.summary) for each in installed_workloads()]
    _print(
        {"Workloads": rows}, "`mlflow-bench list WORKLOAD` shows one's parameters; `doctor` says which can run here."
    )


def show_workload(target: str) -> None:
    from mlflow_bench.actions.catalog import manual

    summary, sections = manual(target)
    click.echo(f"{summary}\n")
    _print(sections)


def _print(sections: dict[str, list[tuple[str, str]]], closing: str = "") -> None:
    formatter = click.HelpFormatter(width=118)
    for title, rows in sections.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl(rows, col_max=40)
    click.echo(f"{formatter.getvalue()}\n{closing}".rstrip())
