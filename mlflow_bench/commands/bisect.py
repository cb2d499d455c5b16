"""`mlflow-bench bisect`: which commits made a metric worse.

Each comparison is a benchmark of its own, in a folder inside that of the first. The first one's result file is then
replaced by that of the whole search, which has every answer so far. `sync` delivers that, and `resume` reads it.
"""

import json
import os
import re
import shlex
import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import click

from mlflow_bench.analysis.bisect import Search, answer_from, gate_for
from mlflow_bench.analysis.rank import RATES
from mlflow_bench.commands import Exit
from mlflow_bench.commands.concluding import RunOutcome, run_and_show, write_output
from mlflow_bench.commands.dry_run import dry_run
from mlflow_bench.commands.flow import run
from mlflow_bench.commands.run import Verbatim
from mlflow_bench.commands.sources import load_path
from mlflow_bench.commands.sync import deliver
from mlflow_bench.errors import Refusal
from mlflow_bench.plan import commits
from mlflow_bench.plan.model import Commit, Plan
from mlflow_bench.plan.planner import make_plan
from mlflow_bench.plan.request import Request, lost_a_secret
from mlflow_bench.probes.git import git
from mlflow_bench.record.events import Status
from mlflow_bench.redaction import redact, redact_all
from mlflow_bench.report import terminal, words
from mlflow_bench.report.bisect import progress_line
from mlflow_bench.report.blocks import Line
from mlflow_bench.results.bisect import Answer, Bisect, Culprit, Question
from mlflow_bench.results.journal import Journal
from mlflow_bench.results.layout import Layout, new_layout, write_text
from mlflow_bench.results.model import Result
from mlflow_bench.runner import checkouts
from mlflow_bench.runner.progress import say
from mlflow_bench.runner.signals import Interrupted, Stop

_BEGAN = "bisect.json"  # The command and its folder.
_SET_BY_BISECT = ("vary", "git_ref", "gate", "gate_history", "largest", "slurm", "nnodes")


@click.command("bisect", cls=Verbatim, options_metavar="")
@click.argument("arguments", nargs=-1, required=True, metavar="GOOD..BAD WORKLOAD [--metric NAME] [--name value ...]")
def command(arguments: tuple[str, ...]) -> int:
    """Find the commits that made a metric worse, and the lines.

    It takes the options of `mlflow-bench run`. The metric is step_ms, unless you give --metric. Your working tree is
    not touched.

    \b
    Examples:
        mlflow-bench bisect v1.2..HEAD script --script train.py
        mlflow-bench bisect main..HEAD bench.py --metric peak_memory_mib
    """
    ends = re.fullmatch(r"(.+?)\.{2,3}(.*)", arguments[0])
    if not ends or len(arguments) < 2 or arguments[1].startswith("-"):
        raise Refusal(
            "give two commits and then a workload, as in: mlflow-bench bisect main..HEAD script --script train.py"
        )
    plan, metric = _plan(arguments[1:], ends[1], ends[2] or "HEAD")
    good, bad = (each.commit for each in plan.cases[0].variants)
    assert good and bad
    chain = commits.chain(Path(good.repository), good.id, bad.id)
    if len(chain) < 2:
        raise Refusal(f"{ends[1]} already has every commit of {ends[2] or 'HEAD'}; give the older commit first")
    if chain[0] != good.id:
        say(f"{ends[1]} has moved on, so the search begins where the two parted: {chain[0][:10]}")
    if plan.settings.dry_run:
        first = f"There are {len(chain) - 1:,} commits to search. Each comparison of two is a benchmark like this:"
        terminal.show([Line(first), *dry_run(plan)])
        return Exit.DONE
    return run_and_show(lambda stop: _Bisection(arguments, plan, Bisect(metric, chain), new_layout(), stop).run())


def is_one(layout: Layout) -> bool:
    return (layout.folder / _BEGAN).exists()


def is_finished(layout: Layout) -> bool:
    return load_path(layout.result).status != "interrupted"


def resume(layout: Layout, stop: Stop) -> RunOutcome:
    """Only the comparison that was cut short is repeated. Each is paired, so the machine may be another."""
    began = json.loads((layout.folder / _BEGAN).read_text(encoding="utf-8"))
    if lost_a_secret(began["arguments"]):
        raise Refusal("cannot resume: the command held a secret, which was not kept; start again")
    if not os.path.isdir(began["folder"]):
        raise Refusal(f"cannot resume: {began['folder']}, where it was started, is gone; restore it")
    os.chdir(began["folder"])
    found = load_path(layout.result).bisect
    assert found is not None
    plan, _ = _plan(began["arguments"][1:], found.commits[0], found.commits[-1])
    return _Bisection(began["arguments"], plan, found, layout, stop).run()


def _plan(arguments: Sequence[str], good: str, bad: str) -> tuple[Plan, str]:
    request = Request.from_arguments(arguments)
    options = dict(request.options)
    metric = str(options.pop("metric").value).strip() if "metric" in options else "step_ms"
    if not re.fullmatch(r"[^,:<>=]+", metric):
        raise Refusal(f"--metric takes one name, such as peak_memory_mib, not {metric!r}")
    if given := [name for name in _SET_BY_BISECT if name in options]:
        raise Refusal(f"bisect compares two commits at a time on this machine, by --metric; leave out {given[0]}")
    if good == bad:
        raise Refusal(f"both ends are {good}; give an older commit that was good, as in {good}~20..{good}")
    ours = {"vary": {"bench_git_ref": [good, bad]}, "bench_gate": f"{metric}:2%", "bench_gate_history": 0}
    plan = make_plan(replace(request, options=options).with_values(ours))
    if len(plan.cases) > 1 or len(plan.cases[0].variants) > 2 or plan.settings.largest or plan.settings.slurm:
        raise Refusal("bisect needs one case and one variant, on this machine; give one value for each axis")
    return plan, metric


class _Bisection:
    """`found` has the answers so far."""

    def __init__(self, arguments: Sequence[str], plan: Plan, found: Bisect, layout: Layout, stop: Stop) -> None:
        self._arguments, self._plan, self._found, self._layout, self._stop = arguments, plan, found, layout, stop
        commit = plan.cases[0].variants[0].commit
        assert commit is not None
        self._root = Path(commit.repository)
        self._asked = 0
        self._ends = load_path(layout.journal) if found.answers else None
        self._locks = ExitStack()

    def run(self) -> RunOutcome:
        search = Search(self._ask, lambda merge, parent: commits.branches(self._root, merge, parent), self._plan.margin)
        with self._locks, checkouts.kept():
            if self._ends:
                self._locks.enter_context(closing(Journal(self._layout.journal)))
            try:
                result = self._write(search.run(self._found.commits))
            except (Interrupted, KeyboardInterrupt):
                if not self._found.answers:
                    shutil.rmtree(self._layout.folder, ignore_errors=True)
                    raise
                result = self._write(None)
        return self._hand_over(result)

    def _ask(self, question: Question) -> Answer:
        answers, number = self._found.answers, self._asked
        self._asked += 1
        if number < len(answers):
            if answers[number].question != question:
                raise Refusal("cannot resume: the options or the history have changed; start again")
            return answers[number]
        self._stop.check()
        answers.append(self._measure(question, self._layout_of(number)))
        self._name([question.before, question.after])
        say(progress_line(self._found, answers[-1]))
        self._write(None)
        if not number:
            self._locks.enter_context(closing(Journal(self._layout.journal)))
            began = {"arguments": redact_all(list(self._arguments)), "folder": os.getcwd()}
            write_text(self._layout.folder / _BEGAN, json.dumps(began))
        return answers[-1]

    def _layout_of(self, number: int) -> Layout:
        return Layout(self._layout.folder / "comparisons" / str(number)) if number else self._layout

    def _measure(self, question: Question, layout: Layout) -> Answer:
        shutil.rmtree(layout.folder, ignore_errors=True)  # What an interruption left.
        try:
            result = run(self._plan_for(question), self._stop, layout).result
        except Refusal as refusal:
            # A hook refuses for all variants, as when a commit lacks the script.
            judged = [each.question for each in self._found.answers if each.ratio]
            sound = {commit for each in judged for commit in (each.before, each.after)}
            new = [commit for commit in (question.before, question.after) if commit not in sound]
            if question.purpose == "ends" or not new:
                raise
            return Answer(question, broken=dict.fromkeys(new, redact(str(refusal))))
        if result.status == "interrupted":
            raise Interrupted
        self._ends = self._ends or result
        return answer_from(question, result, self._found.metric, words.reasons)

    def _plan_for(self, question: Question) -> Plan:
        """The first plan with other commits, so that the working tree may change meanwhile."""
        plan, metric = self._plan, self._found.metric
        variants = tuple(
            replace(
                each,
                name=f"git_ref={commit[:10]}",
                preset=None,
                values={"git_ref": commit[:10]},
                commit=Commit(str(self._root), commit),
                settings=replace(each.settings, git_ref=commit),
            )
            for each, commit in zip(plan.cases[0].variants, (question.before, question.after), strict=True)
        )
        meaning = plan.workload.meanings[metric]
        settings = replace(
            plan.settings,
            gate=gate_for(question, metric, lower_is_better=meaning.better != "higher"),
            profile=False,
            profile_on_failure=question.purpose == "confirm",
            # Energy takes extra seconds in every trial.
            sensors="none" if plan.settings.sensors == "auto" and not meaning.is_energy else plan.settings.sensors,
            offline=True,
            output=None,
        )
        warnings = plan.warnings if question.purpose == "ends" else []
        only_steps = question.purpose == "search" and metric in ("step_ms", *RATES)
        cases = (replace(plan.cases[0], variants=variants),)
        return replace(plan, cases=cases, settings=settings, warnings=warnings, only_steps=only_steps)

    def _name(self, named: Sequence[str]) -> None:
        for commit in set(named) - self._found.subjects.keys():
            self._found.subjects[commit] = redact(git(self._root, "log", "-1", "--format=%s", commit) or "")

    def _write(self, culprits: list[Culprit] | None) -> Result:
        """Store the result: the two ends, and each culprit beside its parent. `culprits` is None until the end."""
        assert self._ends is not None
        ends, answers, parts = self._ends, self._found.answers, [self._ends]
        for culprit in culprits or ():
            self._name([culprit.commit, *culprit.suspects])
            parts.append(self._confirmation(culprit, 2 * len(parts)))
        skipped = list(dict.fromkeys(commit for each in answers for commit in each.broken))
        status: Status = "interrupted" if culprits is None else "failed" if answers[0].broken else "finished"
        name = self._plan.settings.run_name or redact(f"bisect {self._arguments[0]} {ends.workload}")
        result = Result(
            id=ends.id,
            workload=ends.workload,
            status=status,
            started_at=ends.started_at,
            ended_at=time.time(),
            settings=replace(ends.settings, gate=None, run_name=name, offline=self._plan.settings.offline),
            margin=ends.margin,
            provenance=ends.provenance | {"command": redact(shlex.join(["mlflow-bench", "bisect", *self._arguments]))},
            warnings=ends.warnings,
            conclusions=[each for part in parts for each in part.conclusions],
            comparisons=[each for part in parts for each in part.comparisons],
            agreements=[each for part in parts for each in part.agreements],
            variants=[each for part in parts for each in part.variants],
            bisect=replace(self._found, skipped=skipped, culprits=culprits or []),
        )
        self._layout.receipt.unlink(missing_ok=True)
        write_text(self._layout.result, result.to_json())
        return result

    def _confirmation(self, culprit: Culprit, first_variant: int) -> Result:
        """Make the benchmark that confirmed it a case of the whole."""
        asked = [(each.question.before, each.question.after, each.question.purpose) for each in self._found.answers]
        layout = self._layout_of(asked.index((culprit.before, culprit.commit, "confirm")))
        for side in (0, 1):
            if (source := layout.artifacts(side)).is_dir():
                shutil.copytree(source, self._layout.artifacts(first_variant + side), dirs_exist_ok=True)
        result = load_path(layout.result)
        label = {"case_label": culprit.case_label}
        parts = ("variants", "comparisons", "agreements", "conclusions")
        return result.model_copy(
            update={part: [each.model_copy(update=label) for each in getattr(result, part)] for part in parts}
        )

    def _hand_over(self, result: Result) -> RunOutcome:
        settings, store, problems = self._plan.settings, None, []
        try:
            if not settings.offline:
                delivery = deliver(self._layout, patience_s=10)
                result, store = delivery.result, delivery.store
        except Refusal as refusal:
            problems.append(redact(str(refusal)))
        return RunOutcome(result, self._layout, store, problems + write_output(result, settings.output))
