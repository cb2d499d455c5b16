"""The steps of a loop that someone else runs: any number of them, no waiting, and nothing done with other ranks."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import TracebackType
from typing import Any, SupportsFloat

from mlflow_bench.errors import Refusal
from mlflow_bench.inline.guard import Guard
from mlflow_bench.record.events import EnergyWindow, Event
from mlflow_bench.worker.loop import MIN_TIMED_SHARE, Loop, Window
from mlflow_bench.worker.step import Step, check_name, number

# A gap between two steps that is long enough for other work, such as an evaluation.
_GAP_S = 0.002


class TrackedStep(Step):
    """Its `phase` is `unmeasured` once enough steps have been measured, or measuring has stopped."""

    def __init__(self, loop: "OpenLoop", index: int, phase: str) -> None:
        self._guard = loop.guard
        self.timing = phase != "unmeasured"
        super().__init__(loop, index, phase)

    def stage(self, name: str, *, memory: bool = False) -> AbstractContextManager[None]:  # type: ignore[override]
        return _Shielded(super().stage(name, memory=memory), self._guard) if self.timing else nullcontext()

    def untimed(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return _Shielded(super().untimed(), self._guard) if self.timing else nullcontext()

    def record_stage(self, name: str, time_ms: float) -> None:
        with self._guard:
            self._require_open()
            super().record_stage(name, number("stage_time", time_ms))

    def log(self, named: Mapping[str, SupportsFloat] | None = None, /, **values: SupportsFloat) -> None:
        with self._guard:
            super().log(named, **values)

    def observe(self, name: str, values: Iterable[SupportsFloat]) -> None:
        with self._guard:
            check_name(name, "value")
            if not isinstance(values, Iterable):
                raise Refusal(f"observe takes several values for {name}; give a list, or use step.log")
            super().observe(name, values)

    def end(self, time_ms: float | None = None) -> None:
        if self.timing:
            self.timing = False
            with self._guard:
                super().end(time_ms)

    def _numbers(self) -> tuple[dict[str, float], dict[str, list[float]]]:
        """One bad value costs only itself."""
        values, samples = {}, {}
        for name, value in self._values.items():
            with self._guard:
                values[name] = self._value(name, value)
        for name, listed in self._samples.items():
            with self._guard:
                samples[name] = [number(name, each) for each in listed]
        return values, samples


class _Shielded:
    """One of our blocks around the user's body, which always runs. Only what the body raises gets out."""

    def __init__(self, block: AbstractContextManager[None], guard: Guard) -> None:
        self._block = block
        self._guard = guard
        self._entered = False

    def __enter__(self) -> None:
        with self._guard:
            self._block.__enter__()
            self._entered = True

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._entered:
            with self._guard:
                self._block.__exit__(kind, error, trace)


class OpenLoop(Loop):
    """Measures at most `steps` steps, and lets any number pass. An `endless` one always wants more.

    Attributes:
        on_first_step, on_measuring: Called once each: before the first step, and the first measured one.
        fields: The devices in use, as the monitor wants them.
        longest: The longest stretch of measured steps with next to nothing else between them.
    """

    def __init__(self, emit: Callable[[Event], None], guard: Guard, warmup: int, steps: int, *, endless: bool) -> None:
        super().__init__(emit, warmup, steps)
        self._endless = endless
        self.guard = guard
        self.on_first_step: Callable[[], None] | None = None
        self.on_measuring: Callable[[], None] | None = None
        self.fields: dict[str, Any] = {}
        self.longest: EnergyWindow | None = None
        self._closed = False
        self._unmeasured = 0
        self._stretch: Window | None = None
        self._left_s = time.monotonic()

    @property
    def measured(self) -> int:
        return max(self.done - self._warmup, 0)

    @property
    def measuring(self) -> bool:
        return not self._closed and self.guard.fault is None and self.measured < self._steps

    @property
    def passes(self) -> int:
        return self.done + self._unmeasured

    def more(self) -> bool:
        return self._endless or self.passes < self._warmup + self._steps

    def in_step(self) -> bool:
        return self._open is not None

    def resting_s(self) -> float:
        return 0.0 if self._open else time.monotonic() - self._left_s

    def begin(self) -> TrackedStep:
        if self._open is not None and self.measuring:
            self.guard.warn("a step began before the last one ended, which is left out; end each step, and nest none")
        self.drop()
        if self.measuring:
            with self.guard:
                self._get_ready()
        if not self.measuring:
            self._unmeasured += 1
            return TrackedStep(self, self.passes - 1, "unmeasured")
        step = self._open = TrackedStep(self, self.done, "warmup" if self.done < self._warmup else "measured")
        return step

    def drop(self, step: Step | None = None) -> None:
        """Leave out a step that did not run to its end: by default, whichever is open."""
        if isinstance(self._open, TrackedStep) and step in (None, self._open):
            self._open.timing = False
            self._open = None
            self._left_s = time.monotonic() - _GAP_S

    def take_back(self, step: Step) -> None:
        self.drop(step)
        self._unmeasured -= step.phase == "unmeasured"

    def ended(self, step: Step, record: dict[str, Any]) -> None:
        self._open = None
        self._searching = False
        if not self.measuring:
            return
        self.done += 1
        if step.measured:
            self._stretch_by(record)
            # Read now: the user's own code may reset the allocator's peak, or raise it between steps.
            self.peaks.read(self.device)
        self._emit_step(step, record)
        self._left_s = time.monotonic()

    def repeat(self, label: str, work: Callable[[], object], minus: str | None) -> None:
        raise Refusal("trial.repeat does nothing in a tracked loop, which gets no extra work; use it in a workload")

    def close(self) -> None:
        self.drop()
        self._closed = True
        if self.measured:
            self._emit_memory(self.fields)

    def _get_ready(self) -> None:
        rested_s = self.resting_s()
        first, self.on_first_step = self.on_first_step, None
        if first:
            first()
        self._settle_device()
        if self.done < self._warmup:
            return
        if not self.measured:
            self.fields = self._device_fields()
            start, self.on_measuring = self.on_measuring, None
            if start:
                start()
            self.peaks.start(self.device)
        elif rested_s > _GAP_S:
            self.peaks.reset(self.device)
        self._stretch = self._stretch or Window("step")

    def _stretch_by(self, record: dict[str, Any]) -> None:
        stretch = self._stretch
        assert stretch is not None
        stretch.add(record["time_ms"] / 1000, record.get("values", {}).get("tokens", 0.0))
        # A step may be the first to touch a GPU, whose sensor was then not being read.
        if (fields := self._device_fields()) != self.fields:
            self.fields, self._stretch, self.longest = fields, None, None
        elif not stretch.length_s or stretch.timed_share < MIN_TIMED_SHARE:
            self._stretch = None
        elif self.longest is None or stretch.length_s > self.longest.length_s:
            self.longest = stretch.event()
