"""One timed step, its stages, and what it leaves out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter_ns, process_time
from typing import TYPE_CHECKING, Any, SupportsFloat

from mlflow_bench.errors import Refusal
from mlflow_bench.record.metrics import Use, name_problem
from mlflow_bench.worker.host_memory import peak_mib

if TYPE_CHECKING:
    from resource import struct_rusage

    from mlflow_bench.worker.loop import Loop


class Step:
    """One pass of the loop body.

    Attributes:
        index: Counts from 0 through warm-up and measured steps. An extra pass for energy goes
            through the measured indexes again, so `batches[step.index]` is always in range.
        phase: `warmup`, `measured` or `energy`. Only measured steps reach the timings.
        time_ms: The step's time, once it has ended.
    """

    def __init__(self, loop: Loop, index: int, phase: str) -> None:
        self.index = index
        self.phase = phase
        self.time_ms: float | None = None
        self._loop = loop
        self._stages_ms: dict[str, float] = {}
        # Of each stage that is running: when it began, and how many blocks of its name are open.
        self._running: dict[str, tuple[int, int]] = {}
        self._switched: str | None = None
        # The time that was inside any stage. Stages may lie inside each other, so this is not their sum.
        self._covered_ms = 0.0
        self._covered_since_ns = 0
        self._values: dict[str, list[Any]] = {}
        self._samples: dict[str, list[Any]] = {}
        self._untimed_ns = 0
        self._untimed_cpu_s = 0.0
        self._paused = False
        self._start_cpu_s = process_time()
        self._start_ns = perf_counter_ns()

    @property
    def measured(self) -> bool:
        return self.phase == "measured"

    @contextmanager
    def stage(self, name: str, *, memory: bool = False) -> Iterator[None]:
        """Time a part of the step as `<name>_ms`, waiting for the device at both ends.

        A name used twice in a step adds up, a block that raises counts too, and a stage inside itself counts once.
        `memory=True` also logs `<name>_peak_memory_mib`; such stages must not be inside each other.
        """
        check_name(name, "stage")
        loop = self._loop
        memory = memory and name not in self._running
        if memory:
            with self.untimed():
                loop.peaks.begin_stage(loop.device)
        loop.device.synchronize()
        self._enter(name)
        try:
            yield
        finally:
            if self._leave(name) and memory:
                with self.untimed():
                    loop.peaks.end_stage(loop.device, name)

    def switch_stage(self, name: str | None) -> None:
        """End the stage that the last call began, and begin `name` unless it is None.

        It is for callbacks, which no `with` block can span.
        """
        if name is not None:
            check_name(name, "stage")
        if not (self._switched and self._leave(self._switched)):
            self._loop.device.synchronize()
        self._switched = name
        if name is not None:
            self._enter(name)

    def record_stage(self, name: str, time_ms: float) -> None:
        """Add a stage's time that something else took, such as a trainer's own timer."""
        check_name(name, "stage")
        if not 0 <= time_ms < float("inf"):
            raise Refusal(f"stage {name!r} cannot take {time_ms} ms; record a finite time of 0 or more")
        if name not in self._running:
            self._add_stage(name, float(time_ms))
            self._covered_ms += 0.0 if self._running else time_ms

    def record_child(self, usage: struct_rusage) -> None:
        """Say that the work ran in a child process, with what `os.wait4` gave for it.

        Its CPU time counts as the step's, and its peak memory in place of this process's.
        """
        self._require_open()
        self._start_cpu_s -= usage.ru_utime + usage.ru_stime
        self._loop.peaks.add_child(peak_mib(usage))

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Leave a block out of the step's time, and out of any stage around it."""
        if self._paused:
            yield
            return
        self._loop.synchronize()
        start_ns, start_cpu_s = perf_counter_ns(), process_time()
        self._paused = True
        try:
            yield
        finally:
            self._loop.synchronize()
            self._paused = False
            self._untimed_cpu_s += process_time() - start_cpu_s
            self._untimed_ns += perf_counter_ns() - start_ns

    def log(self, named: Mapping[str, SupportsFloat] | None = None, /, **values: SupportsFloat) -> None:
        """Log numbers as the series `step/<name>`. A tensor is read only after the clock has stopped.

        A name such as `train/loss` goes in a mapping: `step.log({"train/loss": loss})`.
        `tokens`, `samples`, `<stage>_tokens` and `flops` are this rank's work in this step, and give rates.
        `loss` is checked for non-finite values and against the baseline's.
        A name that is logged again in the same step adds up if it is such work, and is averaged otherwise.
        """
        self._require_open()
        if named is not None and not hasattr(named, "items"):
            raise Refusal(f"step.log takes name=value, or a mapping of names to values, not {type(named).__name__}")
        for name, value in [*named.items(), *values.items()] if named else values.items():
            self._values.setdefault(name, []).append(value)

    def observe(self, name: str, values: Iterable[SupportsFloat]) -> None:
        """Add to a distribution with many values a step, which gives its mean and its percentiles."""
        self._require_open()
        self._samples.setdefault(name, []).extend(values)

    def end(self, time_ms: float | None = None) -> None:
        """Stop the clock. `Trial.steps` and `Trial.over` call it for you. `time_ms` is a time taken elsewhere."""
        self._loop.synchronize()
        end_ns = perf_counter_ns()
        cpu_s = process_time() - self._start_cpu_s - self._untimed_cpu_s
        self._require_open()
        self.time_ms = (end_ns - self._start_ns - self._untimed_ns) / 1e6 if time_ms is None else time_ms
        while self._running:  # A step may be ended from inside a stage.
            name, (start_ns, _) = self._running.popitem()
            self._end_stage(name, start_ns, end_ns - self._untimed_ns)
        record: dict[str, Any] = {"time_ms": self.time_ms, "cpu_s": max(cpu_s, 0.0)}
        if self._stages_ms:
            record |= {"stages": self._stages_ms, "other_ms": max(self.time_ms - self._covered_ms, 0.0)}
        values, samples = self._numbers()
        if values:
            record["values"] = values
        if samples:
            record["samples"] = samples
        self._values = {}
        self._loop.ended(self, record)

    def _enter(self, name: str) -> None:
        start_ns, depth = self._running.get(name) or (perf_counter_ns() - self._untimed_ns, 0)
        if not self._running:
            self._covered_since_ns = start_ns
        self._running[name] = start_ns, depth + 1

    def _leave(self, name: str) -> bool:
        """Whether that ended the stage, having waited for the device."""
        start_ns, depth = self._running.pop(name, (0, 0))
        if depth > 1:
            self._running[name] = start_ns, depth - 1
        elif depth:
            self._loop.synchronize()
            self._end_stage(name, start_ns, perf_counter_ns() - self._untimed_ns)
        return depth == 1

    def _end_stage(self, name: str, start_ns: int, end_ns: int) -> None:
        self._add_stage(name, (end_ns - start_ns) / 1e6)
        if not self._running:
            self._covered_ms += (end_ns - self._covered_since_ns) / 1e6

    def _add_stage(self, name: str, time_ms: float) -> None:
        self._stages_ms[name] = self._stages_ms.get(name, 0.0) + time_ms

    def _numbers(self) -> tuple[dict[str, float], dict[str, list[float]]]:
        """What was logged, and what was observed."""
        values = {name: self._value(name, value) for name, value in self._values.items()}
        return values, {name: [number(name, each) for each in listed] for name, listed in self._samples.items()}

    def _value(self, name: str, logged: list[Any]) -> float:
        if name.endswith("_ms") and (stage := name.removesuffix("_ms")) in self._stages_ms:
            raise Refusal(f"the value {name} collides with the stage {stage!r}; rename one of them")
        if len(logged) == 1:
            return number(name, logged[0])
        total = sum(number(name, each) for each in logged)
        return total if self._loop.metrics[name].merge == "sum" else total / len(logged)

    def _require_open(self) -> None:
        if self.time_ms is not None:
            raise Refusal("this step has ended; log its values, and end it, once and inside the loop body")


def check_name(name: str, use: Use = "other") -> None:
    if problem := name_problem(name, use):
        raise Refusal(problem)


def number(name: str, value: Any) -> float:
    check_name(name, "value")
    try:
        if isinstance(value, (str, bytes)):
            raise TypeError
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise Refusal(f"{name} must be one number, not {type(value).__name__} {str(value)[:60]!r}") from None
