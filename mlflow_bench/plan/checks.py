"""Refusals that need the whole plan."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from mlflow_bench.errors import Refusal, suggest
from mlflow_bench.limits import FEWEST_EARLIER, parse_gate, parse_within, refuse_misspelt, require_direction
from mlflow_bench.plan.inspector import Inspector
from mlflow_bench.plan.model import CasePlan, Plan, WorkloadSpec
from mlflow_bench.plan.placeholders import names_in
from mlflow_bench.plan.vocabulary import Vocabulary
from mlflow_bench.record.metrics import samples_needed, split_statistic
from mlflow_bench.record.settings import Settings


def check_settings(plan: Plan) -> None:
    settings = plan.settings
    several_ranks = settings.nnodes > 1 or any(v.settings.nproc > 1 for case in plan.cases for v in case.variants)
    if several_ranks and not plan.workload.distributed:
        raise Refusal(
            f"{plan.workload.name} runs on one rank only; leave out nproc and nnodes "
            "(a workload that can run on several says @workload(distributed=True))"
        )
    if several_ranks and settings.schedule == "lockstep":
        raise Refusal("schedule=lockstep cannot run several ranks; use schedule=sequential")
    if settings.node_rank >= settings.nnodes:
        raise Refusal(
            f"node_rank={settings.node_rank} needs more nodes than nnodes={settings.nnodes}; it counts from 0"
        )
    if settings.slurm and (settings.node_rank or settings.master_addr):
        raise Refusal("with slurm, each job finds its own nodes; leave out node_rank and master_addr")
    if settings.nnodes > 1 and not (settings.master_addr or settings.slurm):
        raise Refusal("several nodes need master_addr, the address of node 0")
    if settings.rounds == "auto" and not plan.margin:
        raise Refusal("rounds=auto runs until the interval is within the margin; give a margin above 0%")
    if settings.largest:
        _check_largest(plan, settings.largest)
    _check_metrics(plan)
    _check_gate(plan)
    if settings.output:
        check_output(Path(settings.output).expanduser().absolute())


def check_with_workload(plan: Plan, inspector: Inspector) -> None:
    """Let the config refuse values, and look for the backend under each interpreter."""
    workload = plan.workload
    for case in plan.cases:
        for variant in case.variants:
            try:
                inspector.check(workload.target, variant.config_params)
            except Refusal as refusal:
                raise Refusal(f"{case.label}: {refusal}" if case.label else str(refusal)) from None
    for python in {v.settings.python or sys.executable for case in plan.cases for v in case.variants}:
        with ExitStack() as stack:
            there = inspector if python == inspector.python else stack.enter_context(Inspector(python))
            if missing := there.missing(workload.requires):
                fix = workload.install_command(missing, python)
                raise Refusal(f"{workload.name} needs {', '.join(missing)}, which {python} lacks; install with: {fix}")


def judged_metrics(settings: Settings) -> tuple[str, ...]:
    limited = [*parse_gate(settings.gate).metrics, *(each.metric for each in parse_within(settings.within))]
    return tuple(dict.fromkeys(filter(None, [*limited, settings.rank_by])))


def searched_parameter(words: Vocabulary, written: str) -> str:
    """Find the parameter that `largest` means."""
    numbers = [
        name
        for name, each in words.per_trial.items()
        if each.kind in ("int", "float", "int|str") and not (each.many or each.choices or name in words.trial_settings)
    ]
    if (name := words.canonical(written)) not in numbers:
        raise Refusal(f"largest needs a parameter that is a number, not {written!r}; {suggest(written, numbers)}")
    return name


def check_placeholders(workload: WorkloadSpec, cases: Sequence[CasePlan]) -> None:
    """A value must have a placeholder to go to. A placeholder that has a value anywhere needs one everywhere."""
    variants = [each for case in cases for each in case.variants]
    given = {name for each in variants for name in each.placeholders.added}
    if unused := given - {name for each in variants for name in each.placeholders.values}:
        places = ", ".join(workload.placeholders)
        raise Refusal(f"unknown parameter {min(unused)!r} for {workload.name}; a placeholder counts only in {places}")
    for each in variants:
        used = set(names_in([each.params[name] for name in workload.placeholders]))
        if lacking := used & given - each.params.keys():
            raise Refusal(f"{{{min(lacking)}}} has no value in some cases or variants; give --{min(lacking)} VALUE too")


def thin_percentiles(settings: Settings, cases: Sequence[CasePlan]) -> list[str]:
    """Warnings for gates on a percentile of the steps that there will be too few steps for."""
    steps = min(each.settings.steps for case in cases for each in case.variants)
    return [
        f"the gate on {name} will fail: it needs {samples_needed(name)} steps a round, and steps is {steps}"
        for name in parse_gate(settings.gate).metrics
        if split_statistic(name)[0] == "step_ms" and steps < samples_needed(name)
    ]


def _check_largest(plan: Plan, name: str) -> None:
    if plan.settings.nnodes > 1:
        raise Refusal("largest searches on one node; find the value there, and then give it to all nodes")
    if plan.settings.schedule == "lockstep" and len(plan.cases[0].variants) > 1:
        raise Refusal("with largest, each variant may fill the memory alone; use schedule=sequential")
    if any(name in case.values for case in plan.cases):
        raise Refusal(f"largest searches for {name}, so the cases cannot set it; give --{name} N to start from N")


def _check_metrics(plan: Plan) -> None:
    """What can be known of the metrics that the settings name, before the workload has logged any."""
    settings, metrics = plan.settings, plan.workload.meanings
    ranking = [settings.rank_by] if settings.rank_by else []
    require_direction(parse_gate(settings.gate).thresholds, metrics, "gate on")
    require_direction(ranking, metrics, "rank by")
    named = judged_metrics(settings)
    refuse_misspelt(named, metrics)
    if "cost_per_million_tokens" in named and not settings.price_per_hour:
        raise Refusal("cost_per_million_tokens needs the machine's price; give --price_per_hour")


def _check_gate(plan: Plan) -> None:
    settings = plan.settings
    budgets = parse_gate(settings.gate).budgets
    noisy = {name for name in parse_gate(settings.gate).metrics if not plan.workload.meanings[name].quality}
    if settings.profile_on_failure and not settings.gate:
        raise Refusal("profile_on_failure needs a gate; add one, such as --gate step_ms:5%, or use --profile")
    if settings.rounds == 1 and any(each.metric in noisy for each in budgets):
        raise Refusal("a budget cannot be judged on one round; use rounds=4 or more")
    if not parse_gate(settings.gate).thresholds:
        if settings.gate_history or (settings.gate_inconclusive and not budgets):
            raise Refusal("gate_history and gate_inconclusive need a gate; add one, such as --gate step_ms:5%")
    elif settings.gate_history:
        if settings.gate_history < FEWEST_EARLIER:
            raise Refusal(f"gate_history must be at least {FEWEST_EARLIER}: fewer runs say too little about the drift")
        if settings.offline:
            raise Refusal("gate_history reads earlier runs from MLflow; leave out offline")
    elif len(plan.cases[0].variants) < 2:
        raise Refusal("a gate needs something to compare with; give two variants, or --gate_history 10")
    elif settings.rounds == 1 and noisy:
        raise Refusal("a gate cannot be judged on one round; use rounds=4 or more")


def check_device(given: str) -> str:
    device = given.strip().lower()
    if not re.fullmatch(r"auto|cpu|gpu|mps|cuda(:\d+)?", device):
        raise Refusal(f"device cannot be {device!r}; choose from auto, cpu, gpu, cuda, cuda:N, mps")
    return device


def check_output(path: Path) -> None:
    existing = next(each for each in (path, *path.parents) if os.path.exists(each))
    if not os.access(existing, os.W_OK) or (existing != path and not existing.is_dir()):
        raise Refusal(f"cannot write the result to {path}: {existing} is not a writable folder; choose another output")
