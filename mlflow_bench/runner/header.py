"""A journal's first event, for a benchmark and for a tracked loop."""

import os
import shlex
import time
from dataclasses import asdict, replace
from typing import cast

from mlflow_bench import __version__
from mlflow_bench.limits import percentage
from mlflow_bench.plan.model import Plan
from mlflow_bench.probes import git, machine
from mlflow_bench.record.events import Header, PlannedCase
from mlflow_bench.record.settings import Settings
from mlflow_bench.results.layout import Layout


def build_header(
    layout: Layout,
    workload: str,
    settings: Settings,
    cases: list[PlannedCase],
    *,
    fingerprint_ignores: list[str],
    file: str,
    command: list[str],
) -> Header:
    """`file` is the code under test, whose commit is recorded."""
    return Header(
        id=layout.folder.name,
        at=time.time(),
        workload=workload,
        settings=settings,
        margin=percentage(settings.margin, "margin"),
        gates={},
        cases=cases,
        fingerprint_ignores=fingerprint_ignores,
        provenance=machine.facts() | git.facts(file) | {"command": shlex.join(command), "version": __version__},
        warnings=[],
    )


def header_of(plan: Plan, layout: Layout) -> Header:
    header = build_header(
        layout,
        plan.workload.name,
        plan.settings,
        planned_cases(plan),
        fingerprint_ignores=[name for name, each in plan.workload.parameters.items() if not each.fingerprint],
        file=plan.workload.file,
        command=["mlflow-bench", "run", *plan.arguments],
    )
    return replace(
        header,
        arguments=list(plan.arguments),
        folder=os.getcwd(),
        code_digest=git.code_digest(plan.workload.file),
        gates=plan.gates,
        metrics=plan.workload.metrics,
        model_parameter=plan.workload.model_parameter,
        warnings=plan.warnings,
    )


def planned_cases(plan: Plan) -> list[PlannedCase]:
    """Without the variants' environment variables, which may hold secrets."""
    cases = [asdict(case) for case in plan.cases]
    for variant in (variant for case in cases for variant in case["variants"]):
        del variant["environment"]
    return cast(list[PlannedCase], cases)
