"""A trial that finds where its steps' time and memory go.

A thread samples the Python stack, which hardly slows a step. Following each line does, and so does torch's profiler,
so those get only the last steps.
"""

from __future__ import annotations

import gzip
import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mlflow_bench.record.events import Operators
from mlflow_bench.record.profile import Profile, Site, Stack
from mlflow_bench.record.worker_jobs import VisibleSettings
from mlflow_bench.worker.channel import Channel
from mlflow_bench.worker.paced_loop import PacedLoop
from mlflow_bench.worker.sampler import Frames, Sampler, Stacks, is_own, node_sites, sites_of, summed
from mlflow_bench.worker.step import Step
from mlflow_bench.worker.torch_trace import Charges, Follower, Node, Timeline, charge, time_by_line
from mlflow_bench.worker.trial import Skipped

_TRACED_STEPS = 3
_MOST_STACKS = 400
_MOST_ROWS = 200


class _ProfiledStep(Step):
    _loop: ProfiledLoop

    def _enter(self, name: str) -> None:
        if name not in self._running:
            self._loop.stage_changes(name, begins=True)
        super()._enter(name)

    def _end_stage(self, name: str, start_ns: int, end_ns: int) -> None:
        super()._end_stage(name, start_ns, end_ns)
        self._loop.stage_changes(name, begins=False)

    @contextmanager
    def untimed(self) -> Iterator[None]:
        with super().untimed(), self._loop.unwatched():
            yield


class ProfiledLoop(PacedLoop):
    step_type = _ProfiledStep

    def __init__(self, channel: Channel, settings: VisibleSettings, artifacts: Path, rank: int) -> None:
        super().__init__(channel, settings)
        self._trace = artifacts / f"trace-rank-{rank}.json.gz"
        self._rank = rank
        self._sampler: Sampler | None = None
        self._traced_steps = 0
        self._is_sampled = self._is_watched = False
        self._timed: Timeline[bool] = Timeline()
        # The step and its stages that are running: when each began, and torch's mark for it.
        self._open_marks: dict[str, tuple[int, Any]] = {}
        self._marks: list[dict[str, Any]] = []
        self._stages_mib: dict[str, float] = {}
        self._torch_profiler: Any = None
        self._follower: Follower | None = None

    def begin(self) -> Step:
        step = super().begin()
        if not step.measured:
            return step
        position = self.done - self._warmup
        first_traced = self._steps - min(_TRACED_STEPS, max(self._steps // 3, 1))
        self._sampler = self._sampler or Sampler()
        self._is_sampled = position < max(first_traced, 1)
        if position >= first_traced and not self._follower:
            self._start_tracing()
        self._begin_mark(f"ProfilerStep#{position}")
        self._watch(True)
        return step

    def ended(self, step: Step, record: dict[str, Any]) -> None:
        if self._is_watched and self._sampler:
            self._watch(False)
            self._note_memory()
            if self.only_children or "launcher" in self.peaks.overall_mib:
                raise Skipped("the work is done in other processes")
            for name in reversed(list(self._open_marks)):
                self._end_mark(name)
            self._sampler.steps += self._is_sampled
            self._traced_steps += bool(self._follower)
            if not step.measured:  # It has been made part of the warm-up.
                self._sampler.forget()
                self._stages_mib = {}
            elif self._follower and self.done + 1 == self._warmup + self._steps:
                self._conclude(self._sampler, self._follower)
        super().ended(step, record)

    def stage_changes(self, name: str, *, begins: bool) -> None:
        if self._is_watched:
            with self.unwatched():
                self._note_memory()
                (self._begin_mark if begins else self._end_mark)(name)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        was_watched = self._is_watched
        self._watch(False)
        try:
            yield
        finally:
            self._watch(was_watched)

    def _watch(self, on: bool) -> None:
        self._is_watched = on
        if self._sampler:
            self._sampler.switch(on and self._is_sampled)
        if self._follower:
            self._timed.change(on, time.time_ns())

    def _note_memory(self) -> None:
        """Charge the peak since the last change to the stage that ran. torch's profiler takes memory of its own."""
        if self._is_sampled:
            peak = self.peaks.read(self.device).get("rss" if self.device.memory_source == "rss" else "allocated")
            self.peaks.reset(self.device)
            name = list(self._open_marks)[-1] if len(self._open_marks) > 1 else "other"
            if peak:
                self._stages_mib[name] = max(peak, self._stages_mib.get(name, 0.0))

    def _begin_mark(self, name: str) -> None:
        mark = sys.modules["torch"].profiler.record_function(name).__enter__() if self._torch_profiler else None
        self._open_marks[name] = time.time_ns(), mark

    def _end_mark(self, name: str) -> None:
        start_ns, mark = self._open_marks.pop(name)
        if mark:
            mark.__exit__(None, None, None)
        self._marks.append(_span(name, start_ns, time.time_ns(), "user_annotation"))

    def _start_tracing(self) -> None:
        is_torch = self.device.memory_source.startswith(("rss", "torch", "mps")) and "jax" not in sys.modules
        if torch := sys.modules.get("torch") if is_torch else None:
            kinds = torch.profiler.ProfilerActivity
            activities = [kinds.CPU, kinds.CUDA] if self.device.name == "cuda" else [kinds.CPU]
            self._torch_profiler = torch.profiler.profile(activities=activities, profile_memory=True)
            self._torch_profiler.start()
        self._follower = Follower(torch, is_own)
        self._follower.start()

    def _conclude(self, sampler: Sampler, follower: Follower) -> None:
        follower.stop()
        self._trace.parent.mkdir(parents=True, exist_ok=True)
        if self._torch_profiler:
            self._torch_profiler.stop()
            self._torch_profiler.export_chrome_trace(str(self._trace))
        else:
            events = [*self._marks, *_spans(sampler.samples)]
            self._trace.write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode()))
        if self._rank:
            return
        followed_ns = time_by_line(follower.lines, self._timed, Timeline())
        stacks = sampler.stacks(_per_step(followed_ns, self._traced_steps))
        if self._torch_profiler:
            clock, operators, profile = self._of_torch(stacks, follower)
        else:
            functions = summed((f"{each[-1].function} ({each[-1].file})", ms) for each, ms in stacks.items() if each)
            clock, operators, profile = "own time of Python functions", _largest(functions), _profile(stacks, {})
        # A stage that measures its own memory resets the same counters.
        for name, mib in self.peaks.stages_mib.items():
            self._stages_mib[name] = max(mib, self._stages_mib.get(name, 0.0))
        self.emit(Operators(clock, operators, asdict(replace(profile, stages_mib=self._stages_mib))))

    def _of_torch(self, stacks: Stacks, follower: Follower) -> tuple[str, dict[str, float], Profile]:
        on_gpu, steps = self.device.name == "cuda", self._traced_steps
        trace = json.loads(gzip.decompress(self._trace.read_bytes()).decode(errors="replace"), strict=False)
        charges = charge(trace, follower, self._timed, on_gpu=on_gpu)
        stacks = _on_gpu(stacks, charges, steps) if on_gpu else summed(_with_gradients(stacks, charges))
        modules_ns = charges.forward_ns | Counter({f"{n}, backward": ns for n, ns in charges.backward_ns.items() if n})
        modules = _largest({name: ns / 1e6 / steps for name, ns in modules_ns.items() if name})
        calls = {name: follower.calls[name.removesuffix(", backward")] / steps for name in modules}
        operators = _largest({name: ns / 1e6 / steps for name, ns in charges.operators_ns.items()})
        held = summed((node_sites(node)[-1], size / 2**20) for node, size in charges.held_bytes.items() if node)
        profile = replace(
            _profile(stacks, _largest(held)),
            modules={name: (ms, calls[name]) for name, ms in modules.items()},
            operator_calls={name: charges.operator_calls[name] / steps for name in operators},
        )
        return f"{'GPU' if on_gpu else 'CPU'} time of torch's operators", operators, profile


def _per_step(times_ns: Counter[Node], steps: int) -> Stacks:
    return summed((node_sites(node), ns / 1e6 / steps) for node, ns in times_ns.items())


def _with_gradients(sampled: Stacks, charges: Charges) -> Iterator[tuple[tuple[Site, ...], float]]:
    """Share out the time of a backward pass among the lines whose gradients it computed."""
    causes_of = {node_sites(line): causes for line, causes in charges.gradients_ns.items()}
    for sites, ms in sampled.items():
        own = tuple(each for each in sites if each.is_own)
        if (causes := causes_of.get(own)) and sites and sites[-1].file.startswith("torch/autograd/"):
            for cause, ns in causes.items():
                yield (*sites, *node_sites(cause)[len(own) :]), ms * ns / max(causes.total(), 1)
        else:
            yield sites, ms


def _on_gpu(sampled: Stacks, charges: Charges, steps: int) -> Stacks:
    """A line gets the time of the kernels that it launched, and its own while the GPU had nothing to do."""
    idle = _per_step(charges.idle_ns, steps)
    # Following the lines slows Python down, so a line gets no more of the idle time than it took without that.
    most = summed((tuple(each for each in sites if each.is_own), ms) for sites, ms in sampled.items())
    busy = _per_step(charges.busy_ns, steps).items()
    return summed([*busy, *((sites, min(ms, most.get(sites, 0.0))) for sites, ms in idle.items())])


def _profile(stacks: Stacks, held_mib: dict[Site, float]) -> Profile:
    """Small stacks lose their libraries' frames. Their time stays with the user's line."""
    large = _largest(stacks, _MOST_STACKS)
    kept = summed(
        (sites if sites in large else tuple(s for s in sites if s.is_own), ms) for sites, ms in stacks.items()
    )
    places = {site: at for at, site in enumerate(dict.fromkeys([*(s for sites in kept for s in sites), *held_mib]))}
    return Profile(
        list(places),
        [Stack(tuple(places[each] for each in sites), round(ms, 4)) for sites, ms in kept.items() if ms],
        held_mib=[(places[site], mib) for site, mib in held_mib.items()],
    )


def _largest(values: dict[Any, float], most: int = _MOST_ROWS) -> dict[Any, float]:
    return dict(sorted(values.items(), key=lambda each: -each[1])[:most])


def _span(name: str, start_ns: int, end_ns: int, kind: str) -> dict[str, Any]:
    times = {"ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
    return {"name": name, "cat": kind, "ph": "X", "pid": 0, "tid": int(kind != "user_annotation"), **times}


def _spans(samples: list[tuple[int, Frames]]) -> Iterator[dict[str, Any]]:
    """A function's span lasts from the first sample that has it to the first that lacks it."""
    running: list[tuple[str, int]] = []
    for at_ns, frames in [*samples, *((at_ns, ()) for at_ns, _ in samples[-1:])]:
        names = [f"{each.function} ({each.file})" for each in sites_of(frames)]
        while [name for name, _ in running] != names[: len(running)]:
            yield _span(*running.pop(), at_ns, "python_function")
        running += [(name, at_ns) for name in names[len(running) :]]
