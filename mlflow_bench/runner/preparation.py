"""Running a workload's `prepare` hook for every case, before any trial."""

from typing import Any

from mlflow_bench.errors import Refusal
from mlflow_bench.home import home
from mlflow_bench.plan.model import VariantPlan
from mlflow_bench.record.events import Event, OnlyPrepared, Preparing, Shared, Skip, Unprepared
from mlflow_bench.record.worker_jobs import CaseJob, PrepareJob
from mlflow_bench.runner.context import Context
from mlflow_bench.runner.diagnosis import Ending
from mlflow_bench.runner.process import WorkerProcess


def prepare(context: Context, *, quietly: bool = False) -> dict[int, dict[str, Any]]:
    """What the hook shared, by the id of each variant that is to run."""
    plan = context.plan
    variants = [each for case in plan.cases for each in case.variants]
    prepared: dict[int, dict[str, Any]] = {each.id: {} for each in variants}
    if not plan.workload.prepares:
        return prepared
    if not quietly:
        context.progress.say(f"preparing {plan.workload.name}")
    names = {each.id: each.name for each in variants}
    skips = {}
    for place in dict.fromkeys(map(_place, variants)):
        cases = {index: [v for v in case.variants if _place(v) == place] for index, case in enumerate(plan.cases)}
        for event in _under_one_interpreter(context, {index: own for index, own in cases.items() if own}):
            if isinstance(event, Shared) and event.variant in prepared:
                prepared[event.variant] |= event.values
            elif isinstance(event, Skip | OnlyPrepared | Unprepared):
                prepared.pop(event.variant, None)
                if isinstance(event, Skip):
                    skips[event.variant] = f"{names[event.variant]}: {event.reason}"
    if len(skips) == len(variants):
        raise Refusal("no variant can run here. " + "; ".join(dict.fromkeys(skips.values())))
    return prepared


def _place(variant: VariantPlan) -> object:
    """Variants that one worker can prepare."""
    return variant.settings.python, variant.commit


def _under_one_interpreter(context: Context, cases: dict[int, list[VariantPlan]]) -> list[Event]:
    """One worker serves all cases. A case that crashes it fails, and a new worker takes the rest."""
    events = []
    while cases:
        worker = _run_worker(context, cases)
        events += worker.events
        ending = worker.ending
        assert ending is not None
        if ending.status == "finished":
            break
        reached = max((each.case for each in worker.events if isinstance(each, Preparing)), default=min(cases))
        if ending.cause == "refusal":
            label = context.plan.cases[reached].label
            raise Refusal(f"{label}: {ending.reason}" if label else str(ending.reason))
        output = context.layout.preparation_output(next(iter(cases.values()))[0].id)
        for variant in cases[reached]:
            failure = Unprepared(ending.reason, output.name, ending.cause, variant=variant.id)
            context.journal.append(failure)
            events.append(failure)
        cases = {index: own for index, own in cases.items() if index > reached}
    return events


def _run_worker(context: Context, cases: dict[int, list[VariantPlan]]) -> WorkerProcess:
    first = next(iter(cases.values()))[0]
    cache = home() / "cache"
    cache.mkdir(parents=True, exist_ok=True)
    listed = [
        CaseJob(
            index,
            str(context.case_folder(own[0])),
            [context.variant_job(v, context.layout.artifacts(v.id)) for v in own],
        )
        for index, own in cases.items()
    ]
    job = PrepareJob(context.plan.workload.target, str(cache), listed)
    context.forker.choose([each for own in cases.values() for each in own])
    context.forker.settle()
    worker = WorkerProcess(context, first, job, context.layout.preparation_output(first.id))
    try:
        worker.advance(lambda: None)
    finally:
        worker.end(Ending("interrupted"))
    return worker
