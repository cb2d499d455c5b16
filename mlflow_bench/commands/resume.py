"""`mlflow-bench resume`: going on with an interrupted benchmark, if it would still measure the same thing."""

import os
import sys
import time
from contextlib import closing
from dataclasses import asdict, replace
from itertools import chain
from typing import Any

import click

from mlflow_bench import __version__
from mlflow_bench.commands import Exit, bisect, cluster
from mlflow_bench.commands.concluding import RunOutcome, conclude, run_and_show
from mlflow_bench.commands.dry_run import dry_run
from mlflow_bench.commands.flow import complete, upload_for
from mlflow_bench.commands.sources import all_local, find_local
from mlflow_bench.errors import Refusal
from mlflow_bench.plan.inspector import Inspector
from mlflow_bench.plan.model import Plan
from mlflow_bench.plan.planner import plan_from_arguments
from mlflow_bench.plan.request import lost_a_secret
from mlflow_bench.probes import machine
from mlflow_bench.record.events import End, Extended, Facts, Header, PlannedCase, Resumed
from mlflow_bench.record.params import spell
from mlflow_bench.redaction import redact_all
from mlflow_bench.report import terminal
from mlflow_bench.report.document import Block, Line
from mlflow_bench.results.completed import read_completed
from mlflow_bench.results.journal import Busy, Journal, read_header, read_journal
from mlflow_bench.results.layout import Layout
from mlflow_bench.results.model import Result
from mlflow_bench.results.replay import replay
from mlflow_bench.runner import benchmark
from mlflow_bench.runner.context import Context
from mlflow_bench.runner.header import code_digest, planned_cases
from mlflow_bench.runner.preparation import prepare
from mlflow_bench.runner.signals import Stop


@click.command("resume")
@click.argument("reference", metavar="[BENCHMARK]", required=False)
@click.option("--dry_run", "--dry-run", "is_dry", is_flag=True, help="List the trials that are left, and run none.")
@click.option(
    "--rounds",
    type=click.Choice(["auto"], case_sensitive=False),
    help="Go on until the answer is settled, past the default's 14 rounds and 15 minutes.",
)
def command(reference: str | None, is_dry: bool, rounds: str | None) -> int:
    """Continue a benchmark that was interrupted, or that ended unsettled.

    BENCHMARK is its id, its folder or its run id. By default it is the latest that was interrupted, or with --rounds
    the latest of all.

    \b
    Examples:
        mlflow-bench resume --dry-run
        mlflow-bench resume 20260131-120000-1a2b3c4d --rounds auto
    """

    if is_dry:
        terminal.show(dry_resume(reference, extend=bool(rounds)))
        return Exit.DONE
    return run_and_show(lambda stop: resume(reference, stop, extend=bool(rounds)))


def resume(reference: str | None, stop: Stop, *, extend: bool = False) -> RunOutcome:
    layout, header, extension = _find(reference, extend)
    if bisect.is_one(layout):
        return bisect.resume(layout, stop)
    plan = plan_again(header)
    if plan.settings.slurm:
        return cluster.resume(plan, stop, layout, extension)
    with benchmark.started(plan, stop, layout) as context:
        upload = upload_for(context)
        if _is_finished(layout) and not extension:
            upload.open(resuming=True)
            return conclude(plan, layout, upload)
        before = replay(chain(read_journal(layout.journal), [extension] if extension else []))
        require_same(hardware(header.provenance), hardware(machine.facts()), "the hardware")
        require_same_packages(plan, before)
        prepared = prepare_again(context, before)
        for event in (Resumed(time.time()), extension) if extension else ():
            context.journal.append(event)
        upload.open(resuming=True)
        for stale in (layout.result, layout.report):
            stale.unlink(missing_ok=True)
        context.journal.append(Resumed(time.time()))
        return complete(context, prepared, upload)


def dry_resume(reference: str | None, *, extend: bool = False) -> list[Block]:
    """What `resume` would run, as far as the benchmark's own journal knows."""
    layout, header, extension = _find(reference, extend)
    if bisect.is_one(layout):
        return [Line("This is a bisection. Which comparisons are left depends on their answers.")]
    events = chain(read_journal(layout.journal, steps=False), [extension] if extension else [])
    return dry_run(plan_again(header), read_completed(events))


def _find(reference: str | None, extend: bool) -> tuple[Layout, Header, Extended | None]:
    layout = find_local(reference) if reference else _latest(finished_too=extend)
    Journal(layout.journal).close()  # Refused while it runs, and before we would wait for the machine.
    header = read_header(layout.journal)
    if header is None or header.arguments is None:
        raise Refusal(f"{layout.folder} is not from `mlflow-bench run`, so it cannot be resumed; `sync` delivers it")
    if not extend:
        return layout, header, None
    if isinstance(header.settings.rounds, int):
        raise Refusal(
            f"this benchmark had rounds={header.settings.rounds}, and adding rounds after seeing those would cause "
            "false alarms; start a new one with --rounds auto"
        )
    if not header.margin:
        raise Refusal(
            "rounds=auto runs until the interval is within the margin; start a new benchmark with one above 0%"
        )
    return layout, header, Extended(time.time(), variants=[v["id"] for case in header.cases for v in case["variants"]])


def _is_finished(layout: Layout) -> bool:
    if bisect.is_one(layout):
        return bisect.is_finished(layout)
    marks = [each for each in read_journal(layout.journal, steps=False) if isinstance(each, End | Resumed)]
    return bool(marks) and isinstance(marks[-1], End) and marks[-1].status == "finished"


def _latest(*, finished_too: bool) -> Layout:
    for layout in reversed(all_local()):
        try:
            Journal(layout.journal).close()
        except Busy:
            continue
        if (header := read_header(layout.journal)) and header.arguments and (finished_too or not _is_finished(layout)):
            return layout
    raise Refusal("no interrupted benchmark is on this machine; `mlflow-bench sync` delivers those that finished")


def _changed(what: str, detail: str) -> Refusal:
    return Refusal(f"cannot resume: {what} changed ({detail}); undo that, or start a new benchmark")


def require_same(then: dict[str, Any], now: dict[str, Any], what: str) -> None:
    for name in then | now:
        if spell(then.get(name)) != spell(now.get(name)):
            raise _changed(what, f"{name} was {spell(then.get(name))}, and is {spell(now.get(name))}")


def plan_again(header: Header) -> Plan:
    """From the same arguments in the same folder, so that a changed suite or default shows."""
    assert header.arguments and header.folder
    if lost_a_secret(header.arguments):
        raise Refusal("cannot resume: the command held a secret, which was not kept; start a new benchmark")
    try:
        os.chdir(header.folder)
    except OSError as error:
        raise Refusal(f"cannot resume: {header.folder}, where it was started: {error.strerror}; restore it") from None
    plan = plan_from_arguments(header.arguments, recorded=True)
    require_same({"mlflow-bench": header.provenance["version"]}, {"mlflow-bench": __version__}, "the code")
    if code_digest(plan) != header.code_digest:
        raise _changed("the code", "the script or workload, or its repository")
    require_same(asdict(header.settings), redact_all(asdict(plan.settings)), "a setting")
    require_same(_parameters(header.cases), _parameters(redact_all(planned_cases(plan))), "a parameter")
    return plan


def _parameters(cases: list[PlannedCase]) -> dict[str, Any]:
    return {
        f"{name} of variant {variant['id']} ({variant['name']})": value
        for case in cases
        for variant in case["variants"]
        for name, value in (variant["params"] | variant["settings"] | {"commit": variant["commit"]}).items()
    }


def hardware(facts: dict[str, str]) -> dict[str, str]:
    """Its kind: another machine of the same kind will do."""
    cards = sorted(value for name, value in facts.items() if name.startswith("accelerator.") and name.endswith(".name"))
    return {"cpu": facts["cpu"], "cpu_count": facts["cpu_count"], "accelerators": ", ".join(cards) or "none"}


def require_same_packages(plan: Plan, before: Result) -> None:
    planned = [variant for case in plan.cases for variant in case.variants]
    then = {
        p.settings.python or sys.executable: v.packages
        for p, v in zip(planned, before.variants, strict=True)
        if v.packages
    }
    for python, packages in then.items():
        with Inspector(python) as inspector:
            now = inspector.packages()
        shared = packages.keys() & now.keys()
        require_same({name: packages[name] for name in shared}, {name: now[name] for name in shared}, "a package")


def prepare_again(context: Context, before: Result) -> dict[int, dict[str, Any]]:
    """What was prepared is gone. It must come out the same, and until it has, the journal is left alone."""
    if not any(variant.rounds for variant in before.variants):
        return prepare(context)
    searched = context.plan.settings.largest
    found = read_completed(read_journal(context.layout.journal, steps=False)).largest
    plan = replace(context.plan, cases=tuple(case.with_values(searched, found) for case in context.plan.cases))
    with closing(Journal(context.scratch / "prepared.jsonl")) as aside:
        prepared = prepare(replace(context, plan=plan, journal=aside))
    for event in read_journal(context.scratch / "prepared.jsonl"):
        if isinstance(event, Facts) and event.variant is not None:
            variant = before.variants[event.variant]
            # Until its rounds begin, a search's variant is prepared anew for each value.
            then = variant.provenance if variant.rounds or not searched else {}
            for name in {"model_revision", "data_digest"} & then.keys() & event.facts.keys():
                require_same({name: then[name]}, {name: event.facts[name]}, "the model or the data")
    for number in (each.id for case in context.plan.cases for each in case.variants):
        if (variant := before.variants[number]).status == "interrupted" and number not in prepared:
            raise _changed("the environment", f"{variant.title} can no longer be prepared")
    return prepared
