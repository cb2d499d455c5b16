"""The defaults that a workload chooses once it sees the plan: for its parameters' values, and for a GPU."""

import sys
from contextlib import ExitStack
from typing import Any

from mlflow_bench.plan.checks import judged_metrics
from mlflow_bench.plan.expansion import last, read_axes
from mlflow_bench.plan.inspector import Inspector
from mlflow_bench.plan.model import Plan
from mlflow_bench.plan.options import RawOptions
from mlflow_bench.plan.vocabulary import Vocabulary
from mlflow_bench.probes import gpu
from mlflow_bench.record.params import spell
from mlflow_bench.worker.definition import Asked


def adapted(plan: Plan, inspector: Inspector) -> tuple[dict[str, Any], dict[str, Any]]:
    """Ask the workload's `adapt` for default settings and for metrics, and keep what all variants agree on."""
    asked = Asked(plan.settings.largest, judged_metrics(plan.settings))
    variants = [each for case in plan.cases for each in case.variants]
    answers = [inspector.adapt(plan.workload.target, each.config_params, asked) for each in variants]
    settings, metrics = (
        {
            name: value
            for name, value in answers[0][part].items()
            if all(each[part].get(name) == value for each in answers)
        }
        for part in ("settings", "metrics")
    )
    return settings, metrics


def gpu_options(plan: Plan, words: Vocabulary, layers: list[RawOptions], inspector: Inspector) -> dict[str, str]:
    """Options to add to the user's own `layers`. Asking imports a framework, so the cheap reasons come first."""
    workload, variants = plan.workload, [each for case in plan.cases for each in case.variants]
    if workload.gpu_defaults_unless is None or all(each.settings.device == "cpu" for each in variants):
        return {}
    own = {*workload.settings, *workload.matrix, *(name for each in workload.variants.values() for name in each)}
    given = {name for each in variants for name in each.chosen} - own | {name for layer in layers for name in layer}
    given |= {name for setting in ("vary", "matrix") for name in read_axes(words, last(layers, setting), setting)}
    given |= {plan.settings.largest} if plan.settings.largest else set()
    # A login node says nothing about the nodes that a job will get.
    if given & set(workload.gpu_defaults_unless) or plan.settings.slurm or not gpu.inventory():
        return {}
    answers: list[dict[str, Any]] = []
    with ExitStack() as stack:
        inspectors = {inspector.python: inspector}
        for each in variants:
            if (python := each.settings.python or sys.executable) not in inspectors:
                inspectors[python] = stack.enter_context(Inspector(python))
            answer = inspectors[python].gpu_defaults(workload.target, each.config_params, each.settings.device)
            # One that nobody asked for, and that finds no GPU beside others that do, is there to be skipped.
            if answer or each.named:
                answers.append(answer)
    if not answers or any(each != answers[0] for each in answers):
        return {}
    if given & answers[0].keys() & workload.parameters.keys():
        return {}
    return {name: spell(value) for name, value in answers[0].items() if name not in given}
