"""`mlflow-bench run`. It imports the flow once there is a plan, so that bad input is refused quickly."""

import click

from mlflow_bench.commands import Exit
from mlflow_bench.commands.listing import show_workload
from mlflow_bench.plan.planner import plan_from_arguments


class Verbatim(click.Command):
    """The options depend on the workload, so the planner reads them, `--` included."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args or args[0].startswith("-"):
            if args and not {"-h", "--help"} & set(args):
                raise click.UsageError(
                    f"the options come last: {ctx.command_path} {' '.join(self.collect_usage_pieces(ctx)).strip()}", ctx
                )
            return super().parse_args(ctx, ["--help"] if args else [])
        ctx.params["arguments"] = tuple(args)
        return []


@click.command("run", cls=Verbatim, options_metavar="")
@click.argument("arguments", nargs=-1, required=True, metavar="WORKLOAD|FILE.py[:NAME]|SUITE.yaml [--name value ...]")
def command(arguments: tuple[str, ...]) -> int:
    """Run a benchmark and log it to MLflow.

    The options depend on the workload: `mlflow-bench list WORKLOAD` shows them.

    \b
    Examples:
        mlflow-bench run mlx_cce --seq_len 512 --rounds 6
        mlflow-bench run pretrain --vary attention=eager,sdpa --gate step_ms:5%
        mlflow-bench run script --script train.py --vary git_ref=main,HEAD
    """
    if arguments[1:] in (("--help",), ("-h",)):
        show_workload(arguments[0])
        return Exit.DONE

    plan = plan_from_arguments(arguments)
    if plan.settings.dry_run:
        from mlflow_bench.commands.dry_run import dry_run
        from mlflow_bench.report import terminal

        terminal.show(dry_run(plan))
        return Exit.DONE

    from mlflow_bench.commands.concluding import run_and_show
    from mlflow_bench.commands.flow import run
    from mlflow_bench.runner.benchmark import join

    return run_and_show(lambda stop: join(plan, stop) if plan.settings.node_rank else run(plan, stop))
