"""Measuring all cases: the searches, then rounds that each cover every case, until the question is settled."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

from mlflow_bench.analysis.gate import LAST_CHANCE
from mlflow_bench.analysis.intervals import LOOKS
from mlflow_bench.analysis.judge import AUTO_ROUNDS, USUAL_MINUTES, USUAL_ROUNDS, going_on, judge
from mlflow_bench.limits import parse_gate
from mlflow_bench.plan.model import Plan
from mlflow_bench.record.events import Header, Look, Restarted, Resumed, Skip, Warned
from mlflow_bench.report.words import count
from mlflow_bench.results.completed import Completed, read_completed
from mlflow_bench.results.journal import read_journal
from mlflow_bench.results.model import Result
from mlflow_bench.results.replay import replay
from mlflow_bench.runner.context import Context
from mlflow_bench.runner.largest import find_largest, step_back
from mlflow_bench.runner.nodes import Followers
from mlflow_bench.runner.preparation import prepare
from mlflow_bench.runner.rounds import Prepared, Rounds
from mlflow_bench.temporary import TemporaryFolder

_WITH_NOTHING_TO_DECIDE = 3


def round_bounds(plan: Plan) -> tuple[int, int]:
    """Work out the fewest and the most rounds that a variant gets, unless a time limit ends them."""
    settings, gate = plan.settings, parse_gate(plan.settings.gate)
    if settings.rounds is not None:
        return (LOOKS[0], AUTO_ROUNDS) if settings.rounds == "auto" else (settings.rounds, settings.rounds)
    variants = len(plan.cases[0].variants)
    if gate.budgets or (gate.thresholds and variants > 1):
        return LOOKS[0], LAST_CHANCE
    has_rivals = variants > 1 or (len(plan.cases) > 1 and not settings.slurm)
    return (LOOKS[0], USUAL_ROUNDS) if has_rivals else (_WITH_NOTHING_TO_DECIDE, _WITH_NOTHING_TO_DECIDE)


class Cases:
    """Each decision goes on record, so that a resume keeps it. `header` is for a Slurm job, whose journal has none."""

    def __init__(
        self, context: Context, followers: Followers, between_rounds: Callable[[], None], header: Header | None = None
    ) -> None:
        self._context = context
        self._followers = followers
        self._between_rounds = between_rounds
        self._headers = [header] if header else []
        completed, settings = self._completed(), context.plan.settings
        if completed.extended:
            self._context = replace(context, plan=replace(context.plan, settings=replace(settings, rounds="auto")))
        self._began_s = context.began_s - completed.seconds
        self._end_s = self._began_s + 60 * settings.max_minutes if settings.max_minutes else math.inf
        self._recorded_s = context.began_s

    def run(self, prepared: Prepared) -> None:
        """Run the rounds that the journal lacks. Variants that are not in `prepared` are left out."""
        self._context.progress.begin(self._end_s)
        if not self._context.plan.settings.largest:
            self._measure(self._context, prepared)
            return
        self._search(prepared)
        has_held = False
        while not has_held and (plan := self._at_largest()).cases:
            with TemporaryFolder() as scratch:
                context = replace(self._context, plan=plan, scratch=scratch)
                has_held = self._measure(context, prepare(context, quietly=True))

    def _search(self, prepared: Prepared) -> None:
        context, completed = self._context, self._completed()
        unknown = prepared.keys() - completed.largest.keys() - completed.dropped
        searches = [(case, each) for case in context.plan.cases for each in case.variants if each.id in unknown]
        for place, (case, variant) in enumerate(searches):
            # Each search, and then each case's rounds, get an equal part of the time.
            now_s = time.monotonic()
            end_s = now_s + (self._end_s - now_s) / (len(searches) - place + len(context.plan.cases))
            context.journal.append(find_largest(context, case, variant, completed.tries.get(variant.id, []), end_s))

    def _at_largest(self) -> Plan:
        plan, completed = self._context.plan, self._completed()
        found = {number: value for number, value in completed.largest.items() if number not in completed.dropped}
        cases = [replace(case, variants=tuple(v for v in case.variants if v.id in found)) for case in plan.cases]
        return replace(plan, cases=tuple(c.with_values(plan.settings.largest, found) for c in cases if c.variants))

    def _measure(self, context: Context, prepared: Prepared) -> bool:
        """False if a value of `largest` did not hold, so that the rounds must start again."""
        completed, settings = self._completed(), context.plan.settings
        # One that failed in a round keeps its place in the order of later rounds.
        taking_part = prepared.keys() - (completed.dropped - completed.rounds_done.keys())
        members = [[each for each in case.variants if each.id in taking_part] for case in context.plan.cases]
        cases = [Rounds(context, own, prepared, self._followers, completed) for own in members if own]
        ids = [each.id for own in members for each in own]
        fewest, most = round_bounds(context.plan)
        if len(ids) == 1 and most == USUAL_ROUNDS:  # Its rivals were skipped.
            fewest = most = _WITH_NOTHING_TO_DECIDE
        look = next((completed.looks[n] for n in ids if n in completed.looks), Look(0, ids, fewest, variants=ids))
        last_round_s = 0.0
        while look.going_on:
            done = look.done
            while done < look.until:
                lacking = [n for case in cases for n in case.lacking(done, look.going_on)]
                if lacking and done and time.monotonic() + last_round_s > self._end_s and not _is_begun(cases, done):
                    left = f"{done} of {look.until} rounds" if fewest == most else count(done, "round")
                    context.journal.append(Warned(f"max_minutes left time for {left}", variants=ids))
                    break
                began_s = time.monotonic()
                soft_end_s = self._began_s + 60 * USUAL_MINUTES if most == USUAL_ROUNDS else math.inf
                is_auto = settings.rounds == "auto"
                context.progress.expect(lacking, done, look.until, None if is_auto else most, soft_end_s)
                self._round(context, cases, done, look.going_on)
                last_round_s, done = time.monotonic() - began_s, done + 1
                if settings.largest and not self._has_held(context, cases):
                    return False
            if done == look.until and fewest < most:
                look = self._look(ids, done, is_resumed=done == look.done)
            else:
                look = Look(done, [], done, variants=ids)
            context.journal.append(look)
        gates = judge(self._so_far(ids, look.done)).gates if settings.profile_on_failure else []
        for case in cases if settings.profile or any(each.fails for each in gates) else ():
            if lacking := [each for each in case.lacking(look.done, ids) if each not in completed.profiled]:
                context.progress.expect(lacking, look.done, look.done, look.done)
                self._run(context, case, look.done, lacking, profiled=True)
        return True

    def _round(self, context: Context, cases: Sequence[Rounds], number: int, racing: Sequence[int]) -> None:
        # Forth and back by turns, so that a steady drift cancels between the cases.
        for case in reversed(cases) if number % 2 else cases:
            if not (lacking := case.lacking(number, racing)):
                continue
            if not number and time.monotonic() >= self._end_s and _is_begun(cases, 0):
                for each in lacking:
                    context.journal.append(Skip("max_minutes left no time for it", variant=each))
                case.dropped.update(lacking)
            else:
                self._run(context, case, number, lacking)

    def _run(self, context: Context, case: Rounds, number: int, ids: Sequence[int], *, profiled: bool = False) -> None:
        context.forker.choose(case.variants)
        self._between_rounds()
        context.forker.settle()
        end = case.run(number, ids, profiled=profiled)
        before_s, self._recorded_s = self._recorded_s, time.monotonic()
        context.journal.append(replace(end, seconds=round(self._recorded_s - before_s, 3)))
        context.journal.sync()

    def _look(self, ids: list[int], done: int, *, is_resumed: bool) -> Look:
        result = judge(self._so_far(ids, done))
        labels = {result.variants[number].case_label for number in ids}
        minutes = (time.monotonic() - self._began_s) / 60
        wanted = {id(each) for each in going_on(result, labels, done, minutes, is_resumed=is_resumed)}
        racing = [number for number in ids if id(result.variants[number]) in wanted]
        return Look(done, racing, next(n for n in LOOKS if n > done) if racing else done, variants=ids)

    def _has_held(self, context: Context, cases: Sequence[Rounds]) -> bool:
        """Step back wherever a round broke a limit. The others start again too, so that all share their rounds."""
        variants = [each for case in cases for each in case.variants]
        result, tries = judge(self._so_far([each.id for each in variants], 0)), self._completed().tries
        events = [e for v in variants for e in step_back(context, v, result.variants[v.id], tries.get(v.id, []))]
        if events:
            again = {each.variant for each in events}
            again |= {each.id for each in variants if result.variants[each.id].status == "finished"}
            for event in (Restarted(variants=sorted(again)), *events):
                context.journal.append(event)
        return not events

    def _so_far(self, ids: list[int], done: int) -> Result:
        """The whole rounds, as if the benchmark ended here."""
        ending = [Resumed(time.time()), Look(done, [], done, variants=ids)]
        return replay(chain(self._headers, read_journal(self._context.layout.journal), ending))

    def _completed(self) -> Completed:
        return read_completed(read_journal(self._context.layout.journal, steps=False))


def _is_begun(cases: Sequence[Rounds], number: int) -> bool:
    return any(done > number for case in cases for done in case.done.values())
