"""`dry_run`: all that can be checked without a trial, and a list of the trials that would run."""

import time
from dataclasses import replace

from mlflow_bench.commands.cluster import check_submission
from mlflow_bench.plan.model import Plan
from mlflow_bench.probes.energy.sensors import open_sensors
from mlflow_bench.record.events import End, Skip, as_record, from_record
from mlflow_bench.redaction import redact, redact_all
from mlflow_bench.report.document import Block, Heading, Line, Table
from mlflow_bench.report.words import count
from mlflow_bench.results.completed import Completed
from mlflow_bench.results.layout import new_layout
from mlflow_bench.results.model import Result
from mlflow_bench.results.replay import replay
from mlflow_bench.runner.cases import round_bounds
from mlflow_bench.runner.header import header_of


def dry_run(plan: Plan, completed: Completed | None = None) -> list[Block]:
    """Planning has checked the rest. With `completed`, what a resume has left to do."""
    settings, completed = plan.settings, completed or Completed()
    if settings.slurm:
        check_submission(plan, new_layout())
    else:
        open_sensors(settings.sensors)
    rows, fewest, most = [], 0, 0
    for case in plan.cases:
        for variant in case.variants:
            low, high = _trials_left(plan, variant.id, completed)
            fewest, most = fewest + low, most + high
            own = variant.settings
            rows.append(
                [redact(case.label), redact(variant.name), _span(low, high), f"{own.warmup:,}", f"{own.steps:,}"]
            )
    header = ["case", "variant", "trials", "warm-up steps", "measured steps"]
    skip = 0 if any(case.label for case in plan.cases) else 1
    counts = f"{count(len(plan.cases), 'case')} x {count(len(plan.cases[0].variants), 'variant')}"
    return [
        Heading(f"{plan.workload.name}: {counts}, {_span(fewest, most)} trial{'' if most == 1 else 's'} to run"),
        Table(header[skip:], [row[skip:] for row in rows], range(2 - skip, len(header) - skip)),
        *map(Line, _remarks(plan)),
        *(Line(f"warning: {redact(each)}", "warning") for each in plan.warnings),
    ]


def unmeasured(plan: Plan) -> Result:
    """The plan as a result in which every variant is skipped."""
    header = from_record(redact_all(as_record(header_of(plan, new_layout()))))
    assert header is not None
    skips = [Skip("it was a dry run", variant=each.id) for case in plan.cases for each in case.variants]
    return replay([header, *skips, End("finished", time.time())])


def _trials_left(plan: Plan, variant: int, completed: Completed) -> tuple[int, int]:
    """At least, and at most."""
    if completed.is_done(variant, plan.settings):
        return 0, 0
    settings = replace(plan.settings, rounds="auto") if completed.extended else plan.settings
    fewest, most = round_bounds(replace(plan, settings=settings))
    done = completed.rounds_done.get(variant, 0)
    if look := completed.looks.get(variant):
        # One that is out of the race makes up no rounds, and can come back at the next look at the earliest.
        done = max(done, look.done) if variant in look.going_on else look.until
        fewest, most = look.until, max(most, look.until) if look.going_on else done
    profile = settings.profile and variant not in completed.profiled
    return fewest - done + profile, most - done + profile


def _remarks(plan: Plan) -> list[str]:
    settings, remarks = plan.settings, []
    if settings.largest:
        remarks.append(
            f"Before them, each variant's search for the largest {settings.largest} takes a trial per value."
        )
    if settings.max_minutes:
        remarks.append(f"Fewer run if they take over {settings.max_minutes:g} minutes.")
    if settings.slurm:
        remarks.append("Each case is one Slurm job.")
    unchecked = ["the MLflow store"] * (not settings.offline) + ["the workload's model and data"]
    return [*remarks, f"Nothing was run. Not checked: {', and '.join(unchecked)}."]


def _span(low: int, high: int) -> str:
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"
