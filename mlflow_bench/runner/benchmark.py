"""A benchmark from its plan to a complete journal."""

import shlex
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mlflow_bench import __version__
from mlflow_bench.home import home
from mlflow_bench.plan.model import Plan
from mlflow_bench.plan.vocabulary import TRIAL_SETTINGS
from mlflow_bench.probes import git, gpu, host
from mlflow_bench.probes.energy.sensors import open_sensors
from mlflow_bench.results.journal import SCHEMA, Journal
from mlflow_bench.results.layout import Layout
from mlflow_bench.runner.context import Context
from mlflow_bench.runner.guardian import guarding
from mlflow_bench.runner.nodes import Followers, follow
from mlflow_bench.runner.preparation import prepare
from mlflow_bench.runner.progress import Progress
from mlflow_bench.runner.rounds import Rounds
from mlflow_bench.runner.signals import Interrupted, Stop


def lead(plan: Plan, stop: Stop, before_measuring: Callable[[Context], None]) -> Layout:
    """Run the benchmark, and say where its journal is. A refusal or an interruption before any trial raises."""
    with _started(plan, stop) as context:
        followers, status = Followers(context), "interrupted"
        try:
            try:
                context.journal.append("benchmark", **_header(context))
                prepared = prepare(context)
                followers.gather()
                before_measuring(context)
            except BaseException:
                shutil.rmtree(context.layout.folder)
                raise
            try:
                context.sensors.measure_idle()
                context.progress.begin(set(prepared))
                rounds = Rounds(context, prepared, followers)
                for case in plan.cases:
                    rounds.run_case(case)
                status = "finished"
                context.journal.append("end", status=status, at=time.time())
            except (Interrupted, KeyboardInterrupt):
                context.journal.append("end", status=status, at=time.time())
        finally:
            followers.dismiss(status)
    return context.layout


def join(plan: Plan, stop: Stop) -> str:
    """Take part in node 0's benchmark, and return its status."""
    with _started(plan, stop) as context:
        try:
            prepared = prepare(context)
            context.sensors.measure_idle()
            context.progress.begin(set(prepared))
            return follow(context, prepared, _machine())
        finally:
            shutil.rmtree(context.layout.folder)


@contextmanager
def _started(plan: Plan, stop: Stop) -> Iterator[Context]:
    sensors = open_sensors(plan.settings.sensors)
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
    layout = Layout(home() / "benchmarks" / name)
    with (
        closing(Journal(layout.journal)) as journal,
        tempfile.TemporaryDirectory(prefix="bench-data-", ignore_cleanup_errors=True) as scratch,
        guarding(name),
        closing(Progress(plan)) as progress,
    ):
        yield Context(plan, name, layout, Path(scratch), journal, sensors, progress, stop.check)


def _machine() -> dict[str, str]:
    found = host.facts()
    for index, card in enumerate(gpu.inventory()):
        found |= {f"accelerator.{index}.{name}": value for name, value in card.items()}
    return found


def _header(context: Context) -> dict[str, Any]:
    plan = context.plan
    command = shlex.join(["mlflow-bench", "run", *plan.arguments])
    parameters = plan.workload.parameters | TRIAL_SETTINGS
    return {
        "schema": SCHEMA,
        "id": context.id,
        "at": time.time(),
        "workload": plan.workload.name,
        "settings": asdict(plan.settings),
        "margin": plan.margin,
        "gates": plan.gates,
        "cases": [asdict(case) for case in plan.cases],
        "fingerprint_ignores": [name for name, each in parameters.items() if not each.fingerprint],
        "provenance": _machine() | git.facts(plan.workload.file) | {"command": command, "version": __version__},
        "warnings": plan.warnings,
    }
