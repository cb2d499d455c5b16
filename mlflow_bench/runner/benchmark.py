"""A benchmark from its plan to a complete journal."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from mlflow_bench.errors import Refusal
from mlflow_bench.plan.model import Plan
from mlflow_bench.probes import git, machine
from mlflow_bench.probes.energy.sensors import open_sensors
from mlflow_bench.record.events import Environment, Header, Status, Warned
from mlflow_bench.record.params import FILE_FACT, case_label
from mlflow_bench.results.journal import Journal, read_journal
from mlflow_bench.results.layout import Layout
from mlflow_bench.runner import checkouts
from mlflow_bench.runner.cases import Cases
from mlflow_bench.runner.context import Context
from mlflow_bench.runner.exclusion import alone
from mlflow_bench.runner.forking import Forker
from mlflow_bench.runner.guardian import guarding
from mlflow_bench.runner.header import code_facts, header_of, working_tree
from mlflow_bench.runner.nodes import Followers, follow
from mlflow_bench.runner.preparation import prepare
from mlflow_bench.runner.progress import Progress, say
from mlflow_bench.runner.rounds import Prepared
from mlflow_bench.runner.saved_code import PATCH, save_patch
from mlflow_bench.runner.signals import Interrupted, Stop
from mlflow_bench.temporary import TemporaryFolder


@contextmanager
def started(plan: Plan, stop: Stop, layout: Layout) -> Iterator[Context]:
    """Wait for the machine, and open the journal."""
    sensors = open_sensors(plan.settings.sensors)
    mark = uuid.uuid4().hex
    with (
        closing(Progress(plan)) as progress,
        alone(plan, stop.check, progress.say),
        closing(Journal(layout.journal)) as journal,
        TemporaryFolder() as scratch,
        checkouts.kept(),
        guarding(mark),
        closing(Forker(plan, mark, stop.check)) as forker,
    ):
        yield Context(plan, mark, layout, scratch, journal, sensors, progress, forker, stop.check)


def begin(plan: Plan, layout: Layout, journal: Journal) -> None:
    """Write the header, and show the plan's warnings."""
    for event in (header_of(plan, layout), *code_facts(plan)):
        journal.append(event)
    if plan.gpu_options:
        say(f"Defaults for this GPU, since no model, data or size was given: {case_label(plan.gpu_options)}")
    for warning in plan.warnings:
        say(f"warning: {warning}")


def measure(
    context: Context,
    prepared: Prepared,
    between_rounds: Callable[[], None],
    header: Header | None = None,
) -> Status:
    """Run the rounds that the journal lacks. The status is `finished` or `interrupted`."""
    followers = Followers(context)
    status: Status = "interrupted"
    try:
        followers.gather()
        context.forker.renew()
        context.sensors.measure_idle()
        Cases(context, followers, between_rounds, header).run(prepared)
        status = "finished"
    except (Interrupted, KeyboardInterrupt):
        pass
    finally:
        context.progress.close()
        followers.dismiss(status)
    if context.plan.settings.save_code:
        _save_code(context)
    return status


def _save_code(context: Context) -> None:
    """After the trials, which say what new files they read."""
    if (root := working_tree(context.plan)) is None:
        return
    events = list(read_journal(context.layout.journal, steps=False))
    facts = [
        each.provenance if isinstance(each, Header) else each.facts
        for each in events
        if isinstance(each, (Header, Environment))
    ]
    read = {Path(name.removeprefix(FILE_FACT)) for each in facts for name in each if name.startswith(FILE_FACT)}
    try:
        if git.uncommitted(root).get("git_changes_digest") != facts[0].get("git_changes_digest"):
            raise Refusal("the working tree changed while the benchmark ran")
        if left_out := save_patch(root, read, context.layout.artifacts(0) / PATCH):
            raise Refusal(f"these are over 1 MiB, or seem to hold a secret: {', '.join(left_out)}")
    except Refusal as problem:
        context.journal.append(
            Warned(f"not all code was saved: {problem}", variant=context.plan.cases[0].variants[0].id)
        )


def join(plan: Plan, stop: Stop) -> str:
    """Take part in node 0's benchmark, and return its status."""
    with (
        TemporaryFolder() as folder,
        started(plan, stop, Layout(folder)) as context,
    ):
        prepared = prepare(context)
        context.sensors.measure_idle()
        context.progress.begin()
        return follow(context, prepared, machine.facts())
