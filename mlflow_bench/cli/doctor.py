"""`mlflow-bench doctor`"""

import click


@click.command("doctor")
def command() -> None:
    """Say what can run and be measured here, and the fix for what cannot."""
    from mlflow_bench.actions.doctor import examine
    from mlflow_bench.redaction import redact

    for title, findings in examine():
        click.secho(title, bold=True)
        for name, fine, detail in findings:
            mark = click.style("ok", fg="green") if fine else click.style("no", fg="yellow")
            click.echo(f"  {mark}  {name:<14} {redact(detail)}")
