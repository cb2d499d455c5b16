"""Running a benchmark: from a plan to a judged result, on disk and in MLflow."""

from dataclasses import dataclass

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
    result = judge(replay(read_journal(layout.journal)), plan.gates)
    problems = []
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


def publish(store: Store, result: Result, layout: Layout) -> Result:
    from mlflow_bench.tracking.upload import open_children, upload

    result = open_children(store, result)
    write_text(layout.result, result.to_json())
    upload(store, result, layout)
    return result
