"""Running a benchmark: from a plan to a judged result, on disk and in MLflow."""

from dataclasses import dataclass

from mlflow_bench.actions.compare import with_history
from mlflow_bench.actions.publish import publish
from mlflow_bench.analysis.history import against_past
from mlflow_bench.analysis.verdicts import judge
from mlflow_bench.errors import Refusal
from mlflow_bench.plan.model import Plan
from mlflow_bench.results.files import write_result, write_text
from mlflow_bench.results.journal import read_journal
from mlflow_bench.results.layout import Layout
from mlflow_bench.results.model import Result
from mlflow_bench.results.replay import replay
from mlflow_bench.runner.benchmark import lead
from mlflow_bench.runner.context import Context
from mlflow_bench.runner.signals import Stop
from mlflow_bench.tracking.store import Store, connect


@dataclass(frozen=True)
class Outcome:
    """`store` is None unless the result is in MLflow. `problems` say what could not be stored."""

    result: Result
    layout: Layout
    store: Store | None
    problems: list[str]


def run(plan: Plan, stop: Stop) -> Outcome:
    store: Store | None = None

    def open_run(context: Context) -> None:
        nonlocal store
        for warning in plan.warnings:
            context.progress.say(f"warning: {warning}")
        if not plan.settings.offline:
            store = connect()
            from mlflow_bench.tracking.upload import open_parent

            opened = open_parent(store, replay(read_journal(context.layout.journal)))
            context.journal.append("tracked", run_id=opened.run_id, experiment_id=opened.experiment_id)

    layout = lead(plan, stop, open_run)
    result = replay(read_journal(layout.journal))
    problems, past = [], []
    if store and (most := plan.settings.gate_history):
        try:
            past = with_history(store, result, plan.gates, plan.margin, most)
        except Refusal as refusal:
            problems.append(str(refusal))
            past = [against_past(v, [], metric, plan.margin, most) for v in result.variants for metric in plan.gates]
    result = judge(result, plan.gates, past)
    write_text(layout.result, result.to_json())
    if store:
        try:
            result = publish(store, result, layout)
        except Refusal as refusal:
            store = None
            problems.append(str(refusal))
    if plan.settings.output:
        try:
            write_result(result, plan.settings.output)
        except Refusal as refusal:
            problems.append(str(refusal))
    return Outcome(result, layout, store, problems)
