"""Taking a trial's steps from inside a training loop that the library owns."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mlflow_bench import Step, Trial
from mlflow_bench.workloads.speculator.batches import Batch, count_work


class TimedLoader:
    """The Trainer's loader. A step begins when it asks for a batch, and ends when it logs its profile."""

    batch_sampler = None

    def __init__(self, trial: Trial, batches: Iterator[Batch]) -> None:
        self._trial = trial
        self._batches = batches
        self._step: Step
        self._loader_ms = 0.0

    def __len__(self) -> int:
        return self._trial.n_warmup + self._trial.n_steps

    def __iter__(self) -> Iterator[Batch]:
        while self._trial.more():
            step = self._step = self._trial.begin_step()
            start_s = time.perf_counter()
            batch = next(self._batches)
            self._loader_ms = (time.perf_counter() - start_s) * 1000
            with step.untimed():
                step.log(count_work(batch))
            yield batch

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Take the Trainer's metric records, on every rank, and keep them from any other handler."""
        logger = logging.getLogger("speculators.metrics")
        level = logger.level
        logger.setLevel(logging.INFO)
        logger.addFilter(self._take)
        try:
            yield
        finally:
            logger.removeFilter(self._take)
            logger.setLevel(level)

    def _take(self, record: logging.LogRecord) -> bool:
        if isinstance(record.msg, dict) and record.msg.get("profile"):
            self._end_step(record.msg["profile"], record.msg["train"]["loss"])
        return False

    def _end_step(self, profile: dict[str, Any], loss: float) -> None:
        step = self._step
        # The library's queue time runs from the end of the last step, so it holds the wait for this trial's turn.
        step.record_stage("fetch", self._loader_ms + profile["fetch_ms"] - profile["queue_ms"])
        step.record_stage("forward", profile["fwd_ms"])
        step.record_stage("backward", profile["bwd_ms"])
        step.record_stage("optimizer", profile["opt_ms"])
        step.log(loss=loss, h2d_ms=profile["h2d_ms"], clip_ms=profile["clip_ms"])
        step.end()
