"""The end of every benchmark: from its journal to a judged result, on disk, in MLflow and on the screen."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import click

from mlflow_bench.analysis.judge import judge
from mlflow_bench.commands import Exit
from mlflow_bench.commands.sources import history_gate
from mlflow_bench.errors import Refusal
from mlflow_bench.plan.model import Plan
from mlflow_bench.report import document, terminal
from mlflow_bench.report.document import Line
from mlflow_bench.report.words import worded
from mlflow_bench.results.journal import read_journal
from mlflow_bench.results.layout import Layout, write_text
from mlflow_bench.results.model import Result
from mlflow_bench.results.replay import replay
from mlflow_bench.runner.signals import Interrupted, Stop
from mlflow_bench.store import links
from mlflow_bench.store.connection import Store
from mlflow_bench.store.live import LiveUpload

_MOST_SIDE_BY_SIDE = 8
_EXITS = {"finished": Exit.DONE, "failed": Exit.TRIAL_FAILED, "interrupted": Exit.INTERRUPTED}


@dataclass(frozen=True)
class RunOutcome:
    """`store` is None unless the result is in MLflow. `problems` say what else could not be done."""

    result: Result
    layout: Layout
    store: Store | None
    problems: list[str]
    table_link: str | None = None


def conclude(plan: Plan, layout: Layout, upload: LiveUpload) -> RunOutcome:
    """Judge what the journal holds, and store it."""
    result = replay(read_journal(layout.journal))
    problems: list[str] = []
    result = worded(judge(result, history_gate(result, upload.store, problems)))
    write_text(layout.result, result.to_json())
    if delivery := upload.finish(result):
        result = delivery.result
    problems += write_output(result, plan.settings.output)
    return RunOutcome(
        result, layout, delivery.store if delivery else None, problems, delivery.table_link if delivery else None
    )


def write_output(result: Result, output: str | None) -> list[str]:
    """Write the result to the file or folder that the user named, and say why not if that fails."""
    if output:
        path = Path(output).expanduser()
        try:
            write_text(path / result.file_name if path.is_dir() or output.endswith(os.sep) else path, result.to_json())
        except Refusal as refusal:
            return [str(refusal)]
    return []


def run_and_show(work: Callable[[Stop], RunOutcome | str]) -> int:
    """`work` gives an outcome, or on a node that logs nothing just the benchmark's status."""
    with Stop().listening() as stop:
        try:
            outcome = work(stop)
        except Interrupted:
            raise click.Abort from None
        if isinstance(outcome, str):
            return _EXITS[outcome]
        _show(outcome)
    tripped = Exit.GATE_FAILED if any(each.fails for each in outcome.result.gates) else Exit.DONE
    return _EXITS[outcome.result.status] or tripped


def _show(outcome: RunOutcome) -> None:

    result, store = outcome.result, outcome.store
    lines = [Line(f"warning: {problem}", "warning") for problem in outcome.problems]
    lines += [Line(""), Line(f"Files:         {outcome.layout.folder}")]
    if result.status == "interrupted":
        lines.append(Line(f"To go on:      mlflow-bench resume {result.id}"))
    if store is None:
        lines.append(Line("Not in MLflow yet; to deliver it: mlflow-bench sync"))
    elif result.experiment_id and result.run_id:
        pages = {
            "Start the UI": links.ui_command(store),
            "The run": links.run(store, result.experiment_id, result.run_id),
            "The table": outcome.table_link,
        }
        # Of one case, as only its variants were interleaved. Those of the others can be ticked in the table.
        label = (result.best or result.variants[0]).case_label
        run_ids = [each.run_id for each in result.cases()[label] if each.run_id and each.rounds]
        if 1 < len(run_ids) <= _MOST_SIDE_BY_SIDE:
            link = links.side_by_side(store, result.experiment_id, run_ids)
            pages["Side by side"] = f"{link} ({label})" if link and label else link
            if len(result.cases()) == 1:
                series = links.telling_series(result.best or result.variants[0])
                pages["Curves"] = links.curves(store, result.experiment_id, run_ids, series)
        lines += [Line(f"{title + ':':<15}{link}") for title, link in pages.items() if link]
    terminal.show([*document.summary(result), *lines])
