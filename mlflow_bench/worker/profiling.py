"""A trial that finds where its steps' time and memory go.

A thread samples the Python stack, which hardly slows a step. torch's profiler does, so it gets only the last steps.
"""

from __future__ import annotations

import gzip
import json
import linecache
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from mlflow_bench.record.events import Operators
from mlflow_bench.record.profile import Profile, Site, Stack
from mlflow_bench.record.worker_jobs import VisibleSettings
from mlflow_bench.worker import checkout
from mlflow_bench.worker.channel import Channel
from mlflow_bench.worker.loading import is_users
from mlflow_bench.worker.paced_loop import PacedLoop
from mlflow_bench.worker.step import Step
from mlflow_bench.worker.torch_trace import Charges, Follower, Node, Timeline, charge
from mlflow_bench.worker.trial import Skipped

Frames = tuple[tuple[CodeType, int], ...]
Stacks = dict[tuple[Site, ...], float]

_INTERVAL_S = 0.0005
_TRACED_STEPS = 3
_MOST_STACKS = 400
_MOST_ROWS = 200
_MOST_SAMPLES_KEPT = 200_000
_LONGEST_TEXT = 200
_PACKAGE = str(Path(__file__).parents[1]) + os.sep
# They stand between any two modules, and say nothing.
_PLUMBING = {"_call_impl", "_wrapped_call_impl", "inner", "wrapper", "_fn", "decorate_context", "decorate_autocast"}


class _Sampler:
    """Its clock runs only while it is on. Each sample stands for the time on that clock since the last one."""

    def __init__(self) -> None:
        self.times_ns: Counter[Frames] = Counter()
        self.samples: list[tuple[int, Frames]] = []
        self._thread = threading.get_ident()
        self._on = threading.Event()
        self._counted_ns = self._before_ns = 0
        self._since_ns: int | None = None
        # Python code lets another thread run only this often.
        sys.setswitchinterval(_INTERVAL_S)
        threading.Thread(target=self._run, name="mlflow_bench sampler", daemon=True).start()

    @property
    def total_ns(self) -> int:
        return self._before_ns

    def switch(self, on: bool) -> None:
        since_ns, self._since_ns = self._since_ns, None
        self._before_ns += time.perf_counter_ns() - since_ns if since_ns else 0
        (self._on.set if on else self._on.clear)()
        self._since_ns = time.perf_counter_ns() if on else None

    def forget(self) -> None:
        self.times_ns, self.samples, self._counted_ns, self._before_ns = Counter(), [], 0, 0

    def _run(self) -> None:
        while self._on.wait():
            time.sleep(_INTERVAL_S)
            if since_ns := self._since_ns:
                frames = _frames(sys._current_frames()[self._thread])
                now_ns = self._before_ns + time.perf_counter_ns() - since_ns
                self.times_ns[frames] += now_ns - self._counted_ns
                self._counted_ns = now_ns
                if len(self.samples) < _MOST_SAMPLES_KEPT:
                    self.samples.append((time.time_ns(), frames))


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
        self._sampler: _Sampler | None = None
        self._sampled_steps = self._traced_steps = 0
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
        position, torch = self.done - self._warmup, sys.modules.get("torch")
        uses_torch = (
            torch and self.device.memory_source.startswith(("rss", "torch", "mps")) and "jax" not in sys.modules
        )
        traced = min(_TRACED_STEPS, max(self._steps // 3, 1)) if uses_torch else 0
        self._sampler = self._sampler or _Sampler()
        self._is_sampled = position < max(self._steps - traced, 1)
        if position >= self._steps - traced and not self._torch_profiler:
            self._start_tracing(torch)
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
            self._sampled_steps += self._is_sampled
            self._traced_steps += bool(self._torch_profiler)
            if not step.measured:  # It has been made part of the warm-up.
                self._sampler.forget()
                self._sampled_steps, self._stages_mib = 0, {}
            elif self.done + 1 == self._warmup + self._steps:
                self._conclude(self._sampler)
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
        if self._torch_profiler:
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

    def _start_tracing(self, torch: Any) -> None:
        kinds = torch.profiler.ProfilerActivity
        activities = [kinds.CPU, kinds.CUDA] if self.device.name == "cuda" else [kinds.CPU]
        self._torch_profiler = torch.profiler.profile(activities=activities, profile_memory=True)
        self._torch_profiler.start()
        self._follower = Follower(torch, _is_own)
        self._follower.start()

    def _conclude(self, sampler: _Sampler) -> None:
        self._trace.parent.mkdir(parents=True, exist_ok=True)
        charges, on_gpu = None, False
        if self._follower:
            self._follower.stop()
            self._torch_profiler.stop()
            self._torch_profiler.export_chrome_trace(str(self._trace))
            on_gpu = self.device.name == "cuda"
            trace = json.loads(gzip.decompress(self._trace.read_bytes()).decode(errors="replace"), strict=False)
            charges = charge(trace, self._follower, self._timed, on_gpu=on_gpu)
        else:
            events = [*self._marks, *_spans(sampler.samples)]
            self._trace.write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode()))
        if self._rank == 0:
            self.emit(self._event(sampler, charges, on_gpu))

    def _event(self, sampler: _Sampler, charges: Charges | None, on_gpu: bool) -> Operators:
        scale = sampler.total_ns / max(sum(sampler.times_ns.values()), 1) / self._sampled_steps / 1e6
        stacks = _summed((_sites(frames), scale * ns) for frames, ns in sampler.times_ns.items())
        stages_mib = self._stages_mib | {
            n: max(v, self._stages_mib.get(n, 0)) for n, v in self.peaks.stages_mib.items()
        }
        if charges is None or self._follower is None:
            functions = _summed((f"{each[-1].function} ({each[-1].file})", ms) for each, ms in stacks.items() if each)
            profile = replace(_profile(stacks, {}), stages_mib=stages_mib)
            return Operators("own time of Python functions", _largest(functions), asdict(profile))
        steps, calls = self._traced_steps, self._follower.calls
        stacks = _on_gpu(stacks, charges, 1e-6 / steps) if on_gpu else _summed(_with_gradients(stacks, charges))
        modules_ns = charges.forward_ns | Counter({f"{n}, backward": ns for n, ns in charges.backward_ns.items() if n})
        modules = _largest({name: ns / 1e6 / steps for name, ns in modules_ns.items() if name})
        operators = _largest({name: ns / 1e6 / steps for name, ns in charges.operators_ns.items()})
        held = _summed((_node_sites(node)[-1], size / 2**20) for node, size in charges.held_bytes.items() if node)
        profile = replace(
            _profile(stacks, _largest(held)),
            modules={name: (ms, calls[name.removesuffix(", backward")] / steps) for name, ms in modules.items()},
            operator_calls={name: charges.operator_calls[name] / steps for name in operators},
            stages_mib=stages_mib,
        )
        return Operators(f"{'GPU' if on_gpu else 'CPU'} time of torch's operators", operators, asdict(profile))


def _with_gradients(sampled: Stacks, charges: Charges) -> Iterator[tuple[tuple[Site, ...], float]]:
    """Share out the time of a backward pass among the lines whose gradients it computed."""
    causes_of = {_node_sites(line): causes for line, causes in charges.gradients_ns.items()}
    for sites, ms in sampled.items():
        own = tuple(each for each in sites if each.is_own)
        if (causes := causes_of.get(own)) and sites and sites[-1].file.startswith("torch/autograd/"):
            for cause, ns in causes.items():
                yield (*sites, *_node_sites(cause)[len(own) :]), ms * ns / max(causes.total(), 1)
        else:
            yield sites, ms


def _on_gpu(sampled: Stacks, charges: Charges, scale: float) -> Stacks:
    """A line gets the time of the kernels that it launched, and its own while the GPU had nothing to do."""
    idle = _summed((_node_sites(node), scale * ns) for node, ns in charges.idle_ns.items())
    # Following the lines slows Python down, so a line gets no more of the idle time than it took without that.
    most = _summed((tuple(each for each in sites if each.is_own), ms) for sites, ms in sampled.items())
    busy = [(_node_sites(node), scale * ns) for node, ns in charges.busy_ns.items()]
    return _summed([*busy, *((sites, min(ms, most.get(sites, 0.0))) for sites, ms in idle.items())])


def _profile(stacks: Stacks, held_mib: dict[Site, float]) -> Profile:
    """Small stacks lose their libraries' frames. Their time stays with the user's line."""
    large = _largest(stacks, _MOST_STACKS)
    kept = _summed(
        (sites if sites in large else tuple(s for s in sites if s.is_own), ms) for sites, ms in stacks.items()
    )
    places = {site: at for at, site in enumerate(dict.fromkeys([*(s for sites in kept for s in sites), *held_mib]))}
    return Profile(
        list(places),
        [Stack(tuple(places[each] for each in sites), round(ms, 4)) for sites, ms in kept.items() if ms],
        held_mib=[(places[site], mib) for site, mib in held_mib.items()],
    )


def _frames(frame: FrameType | None) -> Frames:
    found = []
    while frame:
        found.append((frame.f_code, frame.f_lineno or frame.f_code.co_firstlineno))
        frame = frame.f_back
    return tuple(reversed(found))


@cache
def _is_own(file: str) -> bool:
    """A built-in workload's code counts as the user's, unless all it does is run theirs."""
    return is_users(file) or (file.startswith(f"{_PACKAGE}workloads") and f"{os.sep}script{os.sep}" not in file)


def _sites(frames: Frames) -> tuple[Site, ...]:
    return tuple(
        _site(code, line if _is_own(code.co_filename) else 0)
        for code, line in frames
        if _is_own(code.co_filename) or not (code.co_filename.startswith(_PACKAGE) or code.co_name in _PLUMBING)
    )


def _node_sites(node: Node) -> tuple[Site, ...]:
    return (*_node_sites(node[0]), _site(node[1], node[2] or node[1].co_firstlineno)) if node else ()


def _site(code: CodeType, line: int) -> Site:
    # A comprehension or a lambda is a function of its own, on a line of the function around it.
    function = getattr(code, "co_qualname", code.co_name).replace(".<locals>", "").partition(".<")[0]
    if function.startswith("<"):
        function = "<module>"
    text = linecache.getline(code.co_filename, line).strip()[:_LONGEST_TEXT] if line else ""
    return Site(_file_name(code.co_filename), function, line, text)


@cache
def _file_name(file: str) -> str:
    """The same name at every commit."""
    for mark in ("/site-packages/", "/dist-packages/"):
        if mark in file:
            return file.rpartition(mark)[2]
    if not is_users(file):
        return file.removeprefix(_PACKAGE) if file.startswith(_PACKAGE) else os.path.basename(file)
    commit = checkout.active()
    name = os.path.relpath(commit.take(Path(file)) if commit else file)
    return name if not name.startswith("../..") else os.path.join(*Path(file).parts[-2:])


def _summed(pairs: Any) -> dict[Any, float]:
    sums: dict[Any, float] = {}
    for key, value in pairs:
        sums[key] = sums.get(key, 0.0) + value
    return sums


def _largest(values: dict[Any, float], most: int = _MOST_ROWS) -> dict[Any, float]:
    return dict(sorted(values.items(), key=lambda each: -each[1])[:most])


def _span(name: str, start_ns: int, end_ns: int, kind: str) -> dict[str, Any]:
    times = {"ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
    return {"name": name, "cat": kind, "ph": "X", "pid": 0, "tid": int(kind != "user_annotation"), **times}


def _spans(samples: list[tuple[int, Frames]]) -> Iterator[dict[str, Any]]:
    """A function's span lasts from the first sample that has it to the first that lacks it."""
    running: list[tuple[str, int]] = []
    for at_ns, frames in [*samples, *((at_ns, ()) for at_ns, _ in samples[-1:])]:
        names = [f"{each.function} ({each.file})" for each in _sites(frames)]
        while [name for name, _ in running] != names[: len(running)]:
            yield _span(*running.pop(), at_ns, "python_function")
        running += [(name, at_ns) for name in names[len(running) :]]
