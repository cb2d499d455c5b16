"""One trial as the runner sees it: a worker, and the monitor that watches it."""

import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from mlflow_bench.plan.model import VariantPlan
from mlflow_bench.record.events import EnergyWindow, Facts, TrialStart, TrialStatus
from mlflow_bench.record.worker_jobs import TrialJob
from mlflow_bench.runner.background import BackgroundWatch
from mlflow_bench.runner.context import Context
from mlflow_bench.runner.diagnosis import Ending
from mlflow_bench.runner.monitor import Monitor
from mlflow_bench.runner.process import WorkerProcess

_PROFILED_STEPS = 30


def _nothing() -> None:
    pass


class TrialRun:
    """Attributes:
    waiting_for: `ready` (set up and warm), `turn` or `measured`; None while it runs and once it has ended.
    """

    def __init__(
        self,
        context: Context,
        number: int,
        variant: VariantPlan,
        round: int,
        prepared: dict[str, Any],
        *,
        profiled: bool = False,
        among: Sequence[VariantPlan] = (),
    ) -> None:
        self.number = number
        self.variant = variant
        self.waiting_for: str | None = None
        self.questions: list[dict[str, Any]] = []
        self.background = BackgroundWatch()
        self._context = context
        self._round = round
        self._lockstep = False
        self._closed = False
        common = context.plan.settings
        # The profiler's trial is one more round, which no figure comes from.
        self.profiled = profiled
        if self.profiled:
            variant = replace(
                variant, settings=replace(variant.settings, steps=min(variant.settings.steps, _PROFILED_STEPS))
            )
        artifacts = context.layout.artifacts(variant.id) / ("profile" if self.profiled else f"round-{round}")
        job = TrialJob(
            target=context.plan.workload.target,
            trial=number,
            variant=context.variant_job(variant, artifacts),
            round=round,
            prepared=prepared,
            folder=str(context.case_folder(variant)),
            profile=self.profiled,
            variants=[each.name for each in among],
        )
        if common.node_rank == 0:
            start = TrialStart(variant.id, round, socket.gethostname(), time.time(), profiled, trial=number)
            context.journal.append(start)
        self._worker = WorkerProcess(context, variant, job, context.layout.output(variant.id, round))
        obstacle = context.forker.obstacle
        context.journal.append(Facts({"start": f"spawned: {obstacle}" if obstacle else "forked"}, trial=number))
        self._monitor = Monitor(
            context.journal.append,
            context.sensors,
            common.node_rank,
            number,
            self._worker.link.pids,
            started=self._worker.started,
        )

    @property
    def ending(self) -> Ending | None:
        return self._worker.ending

    @property
    def pids(self) -> list[int]:
        return list(self._worker.link.pids.values())

    def advance(self, *, lockstep: bool = False, guard: Callable[[], None] = _nothing) -> None:
        """Let the worker go on until it next waits, or ends. `guard` is called at every tick, and may raise."""

        def tick() -> None:
            self._monitor.tick()
            self._context.progress.working(self.variant, self._round, self._worker.steps_done)
            guard()

        if self.waiting_for is not None:
            answer = self._answer(lockstep)
            if self._lockstep:
                self._worker.resume()
            self._worker.link.answer(answer)
        self.waiting_for = None
        if questions := self._worker.advance(tick):
            self.questions, self.waiting_for = questions, questions[0]["ask"]
            tick()
        else:
            self._close()

    def look_at_background(self) -> str | None:
        """Tell why lockstep would flatter it, if anything has shown that. Every round waits as the first does."""
        self.background.look(self.pids, self.questions[0], for_waits=self._round == 0)
        return self.background.working

    def pause(self) -> None:
        if self.ending is None:
            self._lockstep = True
            self._worker.pause()
            self._monitor.paused()

    def run_to_end(self, guard: Callable[[], None] = _nothing) -> None:
        while self.ending is None:
            self.advance(guard=guard)

    def abort(self, status: TrialStatus, reason: str | None = None) -> None:
        self.waiting_for = None
        self._worker.end(Ending(status, reason, first_hand=False))
        self._close()

    def _answer(self, lockstep: bool) -> dict[str, Any]:
        if self.waiting_for == "ready":
            self._monitor.begin_measuring(self.questions)
            # A wait shows only in a step that follows another without a pause, and a short warm-up has none.
            unproven = self._round == 0 and self._context.plan.settings.schedule == "auto"
            return {"lockstep": lockstep, "first_turn_steps": 2 if unproven and self.variant.settings.warmup < 2 else 1}
        if self.waiting_for == "measured":
            sampled = self._monitor.end_measuring(self.questions) and not self._lockstep
            window_s = 0.0 if self.profiled else self._monitor.window_s(self._context.plan.settings.energy_window)
            return {"sampled": sampled, "energy_window_s": window_s}
        return {}

    def _close(self) -> None:
        if self._closed:
            return
        self._closed = True
        windows = [each for each in self._worker.events if isinstance(each, EnergyWindow)]
        self._context.journal.append(self._monitor.close([each for each in windows if each.rank == windows[0].rank]))
