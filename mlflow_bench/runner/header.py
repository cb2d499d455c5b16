"""A journal's first event, for a benchmark and for a tracked loop."""

import os
import shlex
import time
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import cast

from mlflow_bench import __version__
from mlflow_bench.limits import percentage
from mlflow_bench.plan.model import Plan
from mlflow_bench.probes import git, machine
from mlflow_bench.record.events import Facts, Header, PlannedCase
from mlflow_bench.record.params import FILE_FACT
from mlflow_bench.record.settings import Settings
from mlflow_bench.results.layout import Layout


def build_header(
    layout: Layout,
    workload: str,
    settings: Settings,
    cases: list[PlannedCase],
    *,
    fingerprint_ignores: list[str],
    file: str | None,
    command: list[str],
) -> Header:
    """`file` is the code under test, whose commit is recorded."""
    facts = machine.facts() | (git.facts(file) if file else {})
    return Header(
        id=layout.folder.name,
        at=time.time(),
        workload=workload,
        settings=settings,
        margin=percentage(settings.margin, "margin"),
        cases=cases,
        fingerprint_ignores=fingerprint_ignores,
        provenance=facts | {"command": shlex.join(command), "version": __version__},
        warnings=[],
    )


def header_of(plan: Plan, layout: Layout) -> Header:
    code = _code(plan)
    header = build_header(
        layout,
        plan.workload.name,
        plan.settings,
        planned_cases(plan),
        fingerprint_ignores=[name for name, each in plan.workload.parameters.items() if not each.fingerprint],
        file=code[0] if len({git.repository_of(Path(each)) for each in code}) == 1 else None,
        command=["mlflow-bench", "run", *plan.arguments],
    )
    facts = header.provenance | plan.provenance
    if (root := working_tree(plan)) and "git_commit" in facts:
        facts |= git.uncommitted(root)
    if plan.suite_digest:
        facts[FILE_FACT + plan.arguments[0]] = plan.suite_digest
    return replace(
        header,
        provenance={name: value for name, value in facts.items() if value or name not in plan.provenance},
        arguments=list(plan.arguments),
        folder=os.getcwd(),
        code_digest=code_digest(plan),
        metrics=plan.workload.metrics,
        model_parameter=plan.workload.model_parameter,
        warnings=plan.warnings,
    )


def working_tree(plan: Plan) -> Path | None:
    """Find the repository whose files are measured as they are, and not at a commit."""
    files = (v.code or plan.workload.file for case in plan.cases for v in case.variants if not v.commit)
    return git.repository_of(Path(file)) if (file := next(files, None)) else None


def code_digest(plan: Plan) -> str:
    return "-".join(map(git.code_digest, _code(plan)))


def code_facts(plan: Plan) -> list[Facts]:
    """Say whose code each variant measures, for a workload that runs the user's. The fact `code` joins fingerprints."""
    facts_of = cache(lambda code: git.facts(code) | {"code": git.code_name(code)})
    return [Facts(facts_of(v.code), variant=v.id) for case in plan.cases for v in case.variants if v.code]


def _code(plan: Plan) -> list[str]:
    return list(dict.fromkeys(each.code or plan.workload.file for case in plan.cases for each in case.variants))


def planned_cases(plan: Plan) -> list[PlannedCase]:
    """Without the variants' environment variables, which may hold secrets."""
    cases = [asdict(case) for case in plan.cases]
    for variant in (variant for case in cases for variant in case["variants"]):
        del variant["environment"], variant["code"]
    return cast(list[PlannedCase], cases)
