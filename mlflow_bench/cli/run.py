"""`mlflow-bench run`"""

import shlex
from typing import TYPE_CHECKING

import click

from mlflow_bench.cli import status

if TYPE_CHECKING:
    from mlflow_bench.actions.run import Outcome


class _Verbatim(click.Command):
    """The options depend on the workload, so the planner reads them, `--` included."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args or args[0].startswith("-"):
            if args and not {"-h", "--help"} & set(args):
                raise click.UsageError("name the workload first, then its options", ctx)
            return super().parse_args(ctx, ["--help"] if args else [])
        ctx.params["arguments"] = tuple(args)
        return []


@click.command("run", cls=_Verbatim, options_metavar="")
@click.argument("arguments", nargs=-1, required=True, metavar="WORKLOAD|FILE.py[:NAME]|SUITE.yaml [--name value ...]")
def command(arguments: tuple[str, ...]) -> int:
    """Run a benchmark and log it to MLflow.

    `mlflow-bench list WORKLOAD` shows the names that it takes. For example:

    \b
        mlflow-bench run mlx_cce --seq_len 512 --rounds 6
        mlflow-bench run pretrain --vary attention=eager,sdpa --gate step_ms:5%
    """
    if arguments[1:] in (("--help",), ("-h",)):
        from mlflow_bench.cli.listing import show_workload

        show_workload(arguments[0])
        return status.DONE

    from mlflow_bench.plan.planner import plan_from_arguments

    plan = plan_from_arguments(arguments)

    from mlflow_bench.actions.run import run
    from mlflow_bench.runner.benchmark import join
    from mlflow_bench.runner.signals import Interrupted, Stop

    with Stop().listening() as stop:
        try:
            if plan.settings.node_rank:
                return status.OF_BENCHMARK[join(plan, stop)]
            outcome = run(plan, stop)
        except Interrupted:
            raise click.Abort from None
        _show(outcome)
    tripped = status.GATE_FAILED if any(each.fails for each in outcome.result.gates) else status.DONE
    return status.OF_BENCHMARK[outcome.result.status] or tripped


def _show(outcome: "Outcome") -> None:
    from mlflow_bench.report import document, terminal
    from mlflow_bench.report.document import Line

    result, store = outcome.result, outcome.store
    lines = [Line(f"warning: {problem}", "warning") for problem in outcome.problems]
    lines += [Line(""), Line(f"Result, journal and trial output: {outcome.layout.folder}")]
    if store is None:
        lines.append(
            Line(f"Not in MLflow yet; log it with: mlflow-bench import {shlex.quote(str(outcome.layout.folder))}")
        )
    elif result.experiment_id and result.run_id:
        if store.ui_command:
            lines.append(Line(f"Start the UI:  {store.ui_command}"))
        lines.append(Line(f"The run:       {store.run_link(result.experiment_id, result.run_id)}"))
        for label, variants in result.cases().items():
            if len(run_ids := [each.run_id for each in variants if each.run_id and each.rounds]) > 1:
                link = store.side_by_side_link(result.experiment_id, run_ids)
                lines.append(Line(f"Side by side{f' ({label})' if label else ''}:  {link}"))
    terminal.show([*document.summary(result), *lines])
