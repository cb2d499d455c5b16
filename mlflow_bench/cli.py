"""The `mlflow-bench` command. A subcommand's module is imported only when it runs, so help is instant."""

import errno
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn, cast

import click

from mlflow_bench import __version__
from mlflow_bench.commands import Exit
from mlflow_bench.errors import NO_ROOM, Refusal, full_disk_interrupts, suggest
from mlflow_bench.garbage import collect_seldom
from mlflow_bench.home import home
from mlflow_bench.redaction import redact, remember
from mlflow_bench.store.defaults import MLFLOW_DEFAULTS

# Each command's line of help. Its module has the same name, unless Python has taken that.
_SUMMARIES = {
    "run": "Run a benchmark and log it to MLflow.",
    "list": "List the workloads, or one workload's options.",
    "doctor": "Show what can run and be measured on this machine.",
    "compare": "Compare earlier runs with each other.",
    "bisect": "Find the commits that made a metric worse, and the lines.",
    "rerun": "Repeat a stored benchmark at its commit, and compare the two.",
    "history": "Show a metric over time, and mark where it changed.",
    "leaderboard": "Rank stored runs across machines, commits and people.",
    "report": "Write a benchmark's report, as HTML or Markdown.",
    "import": "Log result files to MLflow.",
    "export": "Write runs as JSON result files or as CSV.",
    "sync": "Upload benchmarks that are not in MLflow yet.",
    "resume": "Continue an interrupted benchmark.",
    "clean": "Show or free the disk space that mlflow-bench uses.",
}
_MODULES = {"list": "listing", "import": "importing"}


class _Lazy(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _SUMMARIES:
            ctx.fail(f"there is no command {cmd_name!r}; {suggest(cmd_name, _SUMMARIES)}")
        return cast(click.Command, import_module(f"mlflow_bench.commands.{_MODULES.get(cmd_name, cmd_name)}").command)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_SUMMARIES.items()))


@click.group(cls=_Lazy, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def commands() -> None:
    """LLM benchmarks that log to MLflow, with verdicts that can be believed.

    Exit status: 0 done, 1 a trial failed, 2 bad usage or input, 3 a gate failed, 130 interrupted.
    """


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    collect_seldom()
    _outlast_the_reader()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name, value in MLFLOW_DEFAULTS.items():
        os.environ.setdefault(name, value)
    remember("", sys.argv[1:] if arguments is None else list(arguments))
    try:
        with full_disk_interrupts(f"{home()} or the temporary folder"):
            status = commands.main(arguments, prog_name="mlflow-bench", standalone_mode=False)
    except Refusal as refusal:
        click.echo(f"error: {redact(str(refusal))}", err=True)
        status = Exit.BAD_INPUT
    except click.ClickException as error:
        error.show()
        status = Exit.BAD_INPUT
    except (click.Abort, KeyboardInterrupt):
        click.echo("interrupted", err=True)
        status = Exit.INTERRUPTED
    sys.exit(int(status or 0))


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # The pipe's reader or the terminal is gone, or the log of our progress has filled the disk.
            if error.errno not in (errno.EPIPE, errno.EIO, *(NO_ROOM if self.fileno() == 2 else ())):
                raise
            return len(data)


def _outlast_the_reader() -> None:
    """Losing the reader of a standard stream must change neither the work nor the exit status."""
    # A closed stream's number would go to the next file that is opened, such as the journal.
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(null, True)
    os.close(null)
    for number, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name)
        if stream is getattr(sys, f"__{name}__"):
            raw = io.BufferedWriter(_Forgiving(number, "w", closefd=False))
            encoding = stream.encoding if stream else "utf-8"
            setattr(sys, name, io.TextIOWrapper(raw, encoding, "backslashreplace", line_buffering=True))
