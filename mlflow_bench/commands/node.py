"""A Slurm job's work on a compute node: the rounds that one case lacks. It contacts no MLflow store."""

import os
import sys
import time
from dataclasses import replace
from itertools import chain
from pathlib import Path

from mlflow_bench.cluster import slurm
from mlflow_bench.cluster.gathering import CaseLayout
from mlflow_bench.commands.resume import hardware, plan_again, prepare_again, require_same, require_same_packages
from mlflow_bench.errors import Refusal
from mlflow_bench.plan.model import Plan
from mlflow_bench.probes import machine
from mlflow_bench.record.events import Header, Machine, Resumed
from mlflow_bench.redaction import redact
from mlflow_bench.results.completed import read_completed
from mlflow_bench.results.journal import read_header, read_journal
from mlflow_bench.results.layout import Layout
from mlflow_bench.results.replay import replay
from mlflow_bench.runner import benchmark
from mlflow_bench.runner.signals import Interrupted, Stop


def main(folder: Path, case: int) -> int:
    """The exit status is for Slurm. What became of the trials is in the journal."""
    with Stop().listening() as stop:
        try:
            header = read_header(Layout(folder).journal)
            assert header is not None
            # Planned again and not handed over: no secret is written down, and code that changed in the queue shows.
            full_plan = plan_again(header)
            plan = _on_this_node(full_plan, case)
            if plan.settings.node_rank:
                benchmark.join(plan, stop)
            else:
                _lead(header, full_plan, plan, CaseLayout(folder, case), stop)
        except Refusal as refusal:
            print(f"error: {redact(str(refusal)).removeprefix('cannot resume: ')}", file=sys.stderr)
            return 2
        except Interrupted:
            pass
    return 0


def _on_this_node(full_plan: Plan, case: int) -> Plan:
    settings = full_plan.settings
    if settings.nnodes > 1:
        rank, address = slurm.place_in_job()
        settings = replace(settings, node_rank=rank, master_addr=address)
    if settings.max_minutes:  # As on one machine, each case has an equal share.
        settings = replace(settings, max_minutes=settings.max_minutes / len(full_plan.cases))
    return replace(full_plan, cases=(full_plan.cases[case],), settings=settings)


def _lead(header: Header, full_plan: Plan, plan: Plan, layout: CaseLayout, stop: Stop) -> None:
    ids = [each.id for each in plan.cases[0].variants]
    with benchmark.started(plan, stop, layout) as context:
        extension = read_completed(read_journal(Layout(layout.folder).journal, steps=False)).extended
        own = read_completed(read_journal(layout.journal, steps=False)).extended
        if extension and not (own and own.at == extension.at):
            context.journal.append(replace(extension, variants=ids))
        before = replay(chain([header], read_journal(layout.journal), [Resumed(time.time())]))
        facts = machine.facts()
        if measured := [before.variants[n] for n in ids if before.variants[n].rounds]:
            require_same(hardware(measured[0].provenance), hardware(facts), "the hardware")
            require_same_packages(full_plan, before)
        prepared = prepare_again(context, before)
        facts |= {"slurm_job": os.environ["SLURM_JOB_ID"], "slurm_nodes": os.environ["SLURM_JOB_NODELIST"]}
        context.journal.append(Machine(facts, variants=ids))
        benchmark.measure(context, prepared, lambda: None, header)
