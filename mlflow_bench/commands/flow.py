"""Running a benchmark: from a plan to a judged result, on disk and in MLflow."""

import importlib
import shutil
import time
from typing import Any

from mlflow_bench.analysis.gate import check_names
from mlflow_bench.commands import cluster
from mlflow_bench.commands.concluding import RunOutcome, conclude
from mlflow_bench.errors import Refusal
from mlflow_bench.plan.model import Plan
from mlflow_bench.record.events import End
from mlflow_bench.redaction import redact
from mlflow_bench.report.words import worded
from mlflow_bench.results.journal import read_journal
from mlflow_bench.results.layout import Layout, new_layout
from mlflow_bench.results.replay import replay
from mlflow_bench.runner import benchmark
from mlflow_bench.runner.context import Context
from mlflow_bench.runner.preparation import prepare
from mlflow_bench.runner.progress import say
from mlflow_bench.runner.signals import Stop
from mlflow_bench.store.live import LiveUpload


def run(plan: Plan, stop: Stop, layout: Layout | None = None) -> RunOutcome:
    if plan.settings.slurm:
        return cluster.run(plan, stop)
    with benchmark.started(plan, stop, layout or new_layout()) as context:
        upload = upload_for(context)
        try:
            context.forker.choose(plan.cases[0].variants)  # It imports the framework while we import MLflow.
            benchmark.begin(plan, context.layout, context.journal)
            upload.open()
            if not (context.forker.obstacle or plan.settings.offline):  # We would only be waiting for the template.
                importlib.import_module("mlflow_bench.report.html")
            prepared = prepare(context)
        except BaseException as error:
            upload.cancel(redact(str(error)) or "interrupted before the first trial")
            shutil.rmtree(context.layout.folder)
            raise
        return complete(context, prepared, upload)


def upload_for(context: Context) -> LiveUpload:
    return LiveUpload(context.layout, context.journal, say, offline=context.plan.settings.offline)


def complete(context: Context, prepared: dict[int, dict[str, Any]], upload: LiveUpload) -> RunOutcome:
    """Measure what the journal lacks, and conclude."""
    settings = context.plan.settings
    unchecked = bool(settings.gate or settings.within or settings.rank_by)

    def between_rounds() -> None:
        nonlocal unchecked
        if unchecked:
            so_far = replay(read_journal(context.layout.journal))
            unchecked = not any(each.rounds for each in so_far.variants)
            check_names(so_far)
        upload.update()

    try:
        status = benchmark.measure(context, prepared, between_rounds)
        context.journal.append(End(status, time.time()))
    except Refusal:
        upload.finish(worded(replay(read_journal(context.layout.journal))))  # So that no run stays RUNNING.
        raise
    return conclude(context.plan, context.layout, upload)
