"""Turning a script's own loop into the trial's steps, once it has settled."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from mlflow_bench import Step, Trial
from mlflow_bench.workloads.script.config import Config

# A search for the batch size makes up to 25 attempts.
_MOST_FRESH_STARTS = 32


class Observer:
    """Knows a framework, and so what happens in a step."""

    def log(self, step: Step | None) -> None:
        """The step is about to end. With None, the clock only starts."""

    def review(self, step: Step) -> None:
        """The step has ended, so reading from the device costs it nothing."""

    def is_settling(self) -> bool:
        """Whether the warm-up must go on."""
        return False

    def release(self) -> None:
        """The process is about to end, without the script's own clean-up."""


@dataclass(slots=True)
class Later:
    """A number that is worked out only after the step's clock has stopped."""

    compute: Callable[[], float]

    def __float__(self) -> float:
        return float(self.compute())


class Stepper:
    """One step begins where the last one ended, so every part of the loop is in some step.

    Attributes:
        step: The one that is running.
        done: The steps that have ended.
        cannot_wait: Whether waiting for the device would be an error now.
    """

    def __init__(self, config: Config, trial: Trial) -> None:
        self.step: Step | None = None
        self.done = 0
        self.observers: list[Observer] = []
        self.cannot_wait: Callable[[], bool] = lambda: False
        self._config = config
        self._trial = trial
        self._stage: str | None = None
        self._start_s = time.perf_counter()
        self._first_step_s = 0.0
        self._ends = 0
        self._disturbance: str | None = None
        self._steps_owed = 0
        self._fresh_starts = 0
        self._doubts: set[str] = set()
        self._thread: int | None = threading.get_ident()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_thread", None))

    def is_in_loop(self) -> bool:
        """False in a data loader's threads and forks, which inherit the hooks."""
        return threading.get_ident() == self._thread

    def is_warming_up(self) -> bool:
        return self.done < self._trial.n_warmup

    def notice_work(self) -> None:
        """The first step lacks whatever came before this, so it can only be a warm-up step."""
        if self.step is None and not self.done and self._trial.n_warmup and not self.cannot_wait():
            self.step = self._trial.begin_step()

    def switch(self, stage: str | None) -> None:
        if stage != self._stage and self.step and self._config.stages and not self.cannot_wait():
            self._stage = stage
            self.step.switch_stage(stage)

    def unsettle(self, what: str, steps: int, *, bound_to_end: bool = False) -> None:
        """Say that the running step is no ordinary one, and that the warm-up needs `steps` more after it."""
        self._fresh_starts += not (bound_to_end or self._disturbance)
        self._disturbance, self._steps_owed = what, max(self._steps_owed, steps + 1)

    def extend_first_step(self) -> None:
        """Unless a second step has ended, say that the work of the first lasted until now."""
        if self._ends == 1:
            self._first_step_s = time.perf_counter() - self._start_s

    def doubt(self, reason: str) -> None:
        if reason not in self._doubts:
            self._doubts.add(reason)
            self._trial.doubt(reason)

    def end_step(self) -> None:
        try:
            self._begin_next_step()
        except Exception as problem:
            self.leave(problem)

    def _begin_next_step(self) -> None:
        trial, step = self._trial, self.step
        may_settle = trial.n_warmup > 0 and self._fresh_starts <= _MOST_FRESH_STARTS
        # Other ranks may have seen nothing, and so would not ask for a longer warm-up here.
        if self._disturbance and self.done == trial.n_warmup and may_settle and trial.world_size == 1:
            trial.extend_warmup(1)
        self.step = self._stage = None
        for observer in self.observers:
            observer.log(step)
        if step:
            self._end(step)
        self._disturbance = None
        self._ends += 1
        self.extend_first_step()
        if self._ends == 2:
            trial.record(first_step_s=self._first_step_s)
        if step and self.done == trial.n_warmup:
            is_settling = self._steps_owed > 0 or any(each.is_settling() for each in self.observers)
            trial.extend_warmup(int(may_settle and is_settling))
        if not trial.more():
            self.leave()
        self.step = trial.begin_step()

    def leave(self, problem: Exception | None = None) -> None:
        """An exception would run the script's `finally`, which may save this barely trained model over a real one."""
        for observer in self.observers:
            observer.release()
        self._trial.exit(problem)

    def _end(self, step: Step) -> None:
        if self._config.tokens_per_step:
            step.log(tokens=self._config.tokens_per_step / self._trial.world_size)
        step.end()
        self.done += 1
        self._steps_owed = max(self._steps_owed - 1, 0)
        if self._disturbance and step.measured:
            advice = "name the loop's body with step_at" if self._fresh_starts > _MOST_FRESH_STARTS else "raise warmup"
            self.doubt(f"{self._disturbance} during the measured steps, so they are not alike; {advice}")
        for observer in self.observers:
            observer.review(step)
