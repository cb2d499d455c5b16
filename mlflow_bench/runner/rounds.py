"""Running a case's rounds: whole trials in turn, or all of them a step at a time."""

import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psutil

from mlflow_bench.plan.model import VariantPlan
from mlflow_bench.probes.disturbance import disturbances, read_host
from mlflow_bench.probes.host import available_memory_mib
from mlflow_bench.record.events import RoundEnd, Schedule, Warned
from mlflow_bench.results.completed import Completed
from mlflow_bench.runner import background
from mlflow_bench.runner.context import Context
from mlflow_bench.runner.diagnosis import Ending
from mlflow_bench.runner.nodes import Followers
from mlflow_bench.runner.trial_run import TrialRun

_HEADROOM = 1.25
_RESERVE_SHARE = 0.1
Prepared = dict[int, dict[str, Any]]


class _NotInLockstep(Exception):
    """`schedule=auto` found that the variants cannot take turns."""


class Rounds:
    """Of one case.

    Attributes:
        done: For each variant, the number of the round after its last whole one.
        dropped: The variants that have failed, and are left out from then on.
    """

    def __init__(
        self,
        context: Context,
        variants: Sequence[VariantPlan],
        prepared: Prepared,
        followers: Followers,
        completed: Completed,
    ) -> None:
        self.variants = variants
        self.done = {each.id: completed.rounds_done.get(each.id, 0) for each in variants}
        self.dropped = set(completed.dropped)
        self._context = context
        self._ids = list(self.done)
        self._prepared = prepared
        self._followers = followers
        self._open: list[TrialRun] = []
        self._concluded: list[int] = []
        self._round = 0
        self._racing = list(variants)
        self._schedule = completed.schedules[self._ids[0]] if any(self.done.values()) else None

    def lacking(self, number: int, racing: Collection[int]) -> list[int]:
        """Pick those of the `racing` variants that are its own, and have yet to run this round."""
        return [
            each for each, done in self.done.items() if each in racing and done <= number and each not in self.dropped
        ]

    def run(self, number: int, ids: Sequence[int], *, profiled: bool = False) -> RoundEnd:
        """Run a round of these variants. It counts once the caller has put what is returned on record."""
        self._round, self._racing, self._concluded = number, [each for each in self.variants if each.id in ids], []
        self._schedule = self._schedule or self._choose_schedule()
        before = read_host()
        if profiled or self._schedule == "sequential":
            self._sequential(profiled=profiled)
        else:
            self._try_lockstep()
        # A killed worker's CPU time is not counted as ours, and would pass for another program's.
        if self.dropped.isdisjoint(ids) and not profiled:
            for message in disturbances(before, read_host(), psutil.cpu_count() or 1):
                self._context.journal.append(Warned(message, variants=list(ids)))
        self.done |= dict.fromkeys(ids, number + 1)
        return RoundEnd(variants=list(ids), round=number, trials=self._concluded, profiled=profiled)

    def _choose_schedule(self) -> str:
        """`auto` remains where only the first round can tell."""
        settings, variants = self._context.plan.settings, self.variants
        if settings.schedule != "auto":
            return self._record(settings.schedule, "it was asked for")
        if len(variants) == 1:
            return self._record("sequential", "there is one variant")
        if settings.largest:
            return self._record("sequential", "each variant may fill the memory alone")
        if settings.nnodes > 1 or any(each.settings.nproc > 1 for each in variants):
            return self._record("sequential", "there are several ranks")
        if any(each.settings.device not in ("auto", "cpu") for each in variants):
            return self._record("sequential", "a variant runs on a GPU")
        return "auto"

    def _record(self, schedule: str, reason: str) -> str:
        self._context.journal.append(Schedule(schedule, reason, variants=self._ids))
        return schedule

    def _try_lockstep(self) -> None:
        """Unless lockstep was asked for, a round that it does not suit is run again."""
        may_leave = self._context.plan.settings.schedule == "auto"
        if may_leave and not self._round:
            self._schedule = self._record("lockstep", "all variants run on the CPU, and fit in memory together")
        with self._ending_open_trials():
            try:
                self._lockstep(may_leave=may_leave)
                return
            except _NotInLockstep as why:
                self._schedule = self._record("sequential", str(why))
                if self._round:
                    message = f"only its first {self._round} round(s) ran in lockstep, since then {why}"
                    self._context.journal.append(Warned(message, variants=self._ids))
            # A first trial that has only been set up can go on alone, so a GPU user loses no time.
            kept = [each for each in self._open if len(self._open) == 1 and each.waiting_for == "ready"]
            if not kept:
                self._context.progress.say("Lockstep does not suit these variants, so the round starts again.")
            for trial in list(self._open):
                if trial in kept:
                    trial.run_to_end()
                else:
                    trial.abort("discarded")
                self._conclude(trial)
        self._sequential(but={each.variant.id for each in kept})

    def _sequential(self, *, but: set[int] | None = None, profiled: bool = False) -> None:
        for position in balanced(len(self._racing), self._round):
            variant = self._racing[position]
            if variant.id not in self.dropped and variant.id not in (but or ()):
                with self._ending_open_trials():
                    trial = self._start(variant, profiled=profiled)
                    self._conclude(trial, self._followers.run_with(trial, self._round))

    def _lockstep(self, *, may_leave: bool) -> None:
        variants, round = self._racing, self._round
        trying = may_leave and round == 0
        reserve_mib = _RESERVE_SHARE * (available_memory_mib() or 0.0)
        checked_s = 0.0

        def guard() -> None:
            nonlocal checked_s
            if trying and len(self._open) > 1 and time.monotonic() - checked_s > 0.1:
                checked_s = time.monotonic()
                if _free_mib() < reserve_mib:
                    raise _NotInLockstep("the variants do not fit in memory together")

        trials: dict[int, TrialRun] = {}
        order = [each for each in balanced(len(variants), round) if variants[each].id not in self.dropped]
        # The first round has shown that they fit together.
        early = {at: self._start(variants[at]) for at in order} if round and self._context.plan.only_steps else {}
        for position in order:
            trial = trials[position] = early.get(position) or self._start(variants[position])
            trial.advance(guard=guard)
            if trying and trial.ending is None:
                _require_room(trial.questions[0], still_to_start=len(order) - len(trials))
            self._set_aside(trial, may_leave)
        for turn in range(max(each.settings.steps for each in variants)):
            for position in balanced(len(variants), round + turn):
                if position in trials and trials[position].waiting_for in ("ready", "turn"):
                    trials[position].advance(lockstep=True, guard=guard)
                    self._set_aside(trials[position], may_leave)
        for trial in list(self._open):
            if trial.background.working:
                self._context.journal.append(Warned(background.WARNING, trial=trial.number))
            trial.run_to_end()
            self._conclude(trial)

    def _set_aside(self, trial: TrialRun, may_leave: bool) -> None:
        if trial.ending is not None:
            self._conclude(trial)
            return
        if (working := trial.look_at_background()) and may_leave:
            raise _NotInLockstep(f"{working}, and would gain the other variants' turns")
        trial.pause()

    def _start(self, variant: VariantPlan, *, profiled: bool = False) -> TrialRun:
        # Trials in lockstep run together, so they rest together.
        if not self._open:
            self._cool_down(variant)
        self._context.check()
        self._context.progress.starting(variant, self._round)
        # Random, so that numbers from before a resume, or from another job, never collide.
        number, prepared = secrets.randbits(48), self._prepared[variant.id]
        trial = TrialRun(self._context, number, variant, self._round, prepared, profiled=profiled, among=self.variants)
        self._open.append(trial)
        return trial

    def _cool_down(self, variant: VariantPlan) -> None:
        if rest_s := self._context.plan.settings.cooldown:
            self._context.progress.starting(variant, self._round, f"cooling down for {rest_s:g} s")
            end_s = time.monotonic() + rest_s
            while (left_s := end_s - time.monotonic()) > 0:
                self._context.check()
                time.sleep(min(left_s, 0.1))

    def _conclude(self, trial: TrialRun, ending: Ending | None = None) -> None:
        ending = ending or trial.ending
        assert ending is not None
        self._open.remove(trial)
        self._concluded.append(trial.number)
        if ending.status in ("failed", "skipped"):
            self.dropped.add(trial.variant.id)
        self._context.journal.append(ending.event(trial.number))
        self._context.progress.ended(trial.variant, ending)

    @contextmanager
    def _ending_open_trials(self) -> Iterator[None]:
        try:
            yield
        finally:
            for trial in list(self._open):
                trial.abort("interrupted")
                self._conclude(trial)


def balanced(count: int, turn: int) -> list[int]:
    """The order of `count` items in one turn: a row of a Williams design.

    Over a full cycle (`count` turns, or twice that for an odd count) each item is in each place,
    and follows each other item, equally often. For two items it is AB, BA, AB, ...
    """
    first = [(step + 1) // 2 if step % 2 else (count - step // 2) % count for step in range(count)]
    shift, mirrored = divmod(turn, 2) if count % 2 else (turn, 0)
    row = [(item + shift) % count for item in first]
    return row[::-1] if mirrored else row


def _free_mib() -> float:
    if (free_mib := available_memory_mib()) is None:
        raise _NotInLockstep("the host's free memory cannot be read")
    return free_mib


def _require_room(ready: dict[str, Any], still_to_start: int) -> None:
    if ready["device"] != "cpu":
        raise _NotInLockstep("a variant runs on a GPU")
    if still_to_start * ready["peak_rss_mib"] * _HEADROOM > _free_mib():
        raise _NotInLockstep("the variants do not fit in memory together")
