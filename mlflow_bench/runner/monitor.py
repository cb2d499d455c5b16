"""Samples one trial from outside, at a bounded rate."""

import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import asdict
from functools import partial
from typing import Any

import psutil

from mlflow_bench.probes.energy.sensors import Meter, Sensors
from mlflow_bench.probes.gpu import GpuWatch, watch_gpus
from mlflow_bench.probes.tree import TreeReading, detached_from, read_children, read_tree
from mlflow_bench.record.events import UNSEEN, EnergyWindow, Event, Facts, Probes, Sample, Warned

_ENERGY_EVERY_S = 0.045
_MEMORY_EVERY_S = 0.1
_SERIES_EVERY_S = 1.0
# Reading a big process tree is slow, so it is read less often: it may take this share of one core.
_MEMORY_BUDGET = 0.01
_MOST_EARLY_SAMPLES = 100_000
# A tracked loop may run for days, so the time between samples grows to these shares of the time gone by.
_SERIES_THINNING = 1 / 1000
_ENERGY_THINNING = 1 / 20_000


class Monitor:
    """`record` appends an event to the journal. Memory counts toward the peak only while `in_step()`.

    `started` lists all the processes of the trial, wherever they are in the host's tree.
    """

    def __init__(
        self,
        record: Callable[[Event], None],
        sensors: Sensors,
        node: int,
        trial: int,
        pids: dict[int, int],
        in_step: Callable[[], bool] = lambda: True,
        started: Callable[[], Collection[psutil.Process]] = tuple,
    ) -> None:
        self._record = record
        self._sensors = sensors
        self._node = node
        self._in_step = in_step
        self._started = started
        self._start_s = time.monotonic()
        self._trial = trial
        self._pids = pids
        self._accelerators: list[dict[str, str]] | None = None
        self._meter: Meter | None = None
        self._gpus: GpuWatch | None = None
        self._measuring = self._has_measured = False
        self._nvml_memory = False
        self._read_tree: Callable[[int], TreeReading | None] = read_tree
        self._due_s = {"energy": 0.0, "memory": 0.0, "series": 0.0}
        self._last_cpu: tuple[float, float] | None = None
        self._children_cpu_s = 0.0
        self._tree_peaks_mib: dict[int, float] = {}
        self._nvml_peak_mib: float | None = None
        # When, which rank and how much. Only the worker knows which of them were in the warm-up.
        self._early_mib: deque[tuple[float, int, float]] = deque(maxlen=_MOST_EARLY_SAMPLES)
        self._warmup_peaks_mib: dict[str, float] = {}

    @property
    def has_sensor(self) -> bool:
        return self._meter is not None and self._meter.active

    def window_s(self, asked_s: float) -> float:
        """The length of the energy windows: longer than was asked for a slow sensor, and 0 with none."""
        return max(asked_s, self._meter.shortest_window_s) if self._meter and self._meter.active else 0.0

    def begin_measuring(self, questions: list[dict[str, Any]]) -> None:
        if questions[0].get("only_children"):
            # A server's launcher may have detached its engine.
            detached = detached_from(min(self._pids.values()), self._started()) if len(self._pids) == 1 else ()
            self._read_tree, self._last_cpu = partial(read_children, detached=detached), None
        elif began_s := questions[0].get("warmup_began_s"):
            rising = sorted(self._early_mib, key=lambda sample: sample[2])
            self._warmup_peaks_mib = {str(rank): mib for at, rank, mib in rising if at >= began_s}
        self.watch_devices(questions)
        # A worker is ready a second time if it has extended its warm-up.
        self._measuring, self._tree_peaks_mib, self._nvml_peak_mib = True, {}, None
        self._children_cpu_s = -sum(each.children_cpu_s for each in self._read_memory())
        self._sample_energy()

    def end_measuring(self, questions: list[dict[str, Any]]) -> bool:
        """Whether the same devices were sampled throughout."""
        self._sample_energy()
        unchanged = not self.watch_devices(questions)
        trees = self._read_memory()
        self._children_cpu_s += sum(each.children_cpu_s for each in trees)
        self._write_series(trees)
        self._measuring, self._has_measured = False, True
        return unchanged

    def tick(self) -> None:
        now_s = time.monotonic()
        if now_s >= self._due_s["energy"]:
            self._sample_energy()
        if now_s >= self._due_s["series" if self._has_measured else "memory"]:
            start_cpu_s = time.thread_time()
            trees = self._read_memory()
            self._due_s["memory"] = now_s + max(_MEMORY_EVERY_S, (time.thread_time() - start_cpu_s) / _MEMORY_BUDGET)
            if now_s >= self._due_s["series"]:
                self._write_series(trees)

    def paused(self) -> None:
        """Time spent stopped is no part of the CPU utilisation."""
        self._last_cpu = None

    def close(self, windows: list[EnergyWindow]) -> Probes:
        """The caller records what is returned, since a tracked loop first merges it with other ranks'."""
        self._sample_energy()
        if self._gpus:
            self._record(Facts(self._gpus.facts(), trial=self._trial))
            for message in self._gpus.warnings():
                self._record(Warned(message, trial=self._trial))
        return Probes(
            trial=self._trial,
            node=self._node,
            tree_peaks_mib={str(rank): mib for rank, mib in self._tree_peaks_mib.items()},
            nvml_peak_mib=self._nvml_peak_mib,
            children_cpu_s=max(self._children_cpu_s, 0.0),
            warmup_tree_peaks_mib=self._warmup_peaks_mib,
            energy=self._meter.report([asdict(each) for each in windows]) if self._meter else None,
        )

    def watch_devices(self, questions: list[dict[str, Any]]) -> bool:
        """Whether they changed."""
        accelerators = [each for question in questions for each in question["accelerators"]]
        self._nvml_memory = questions[0]["memory_source"] == "nvml"
        if accelerators == self._accelerators:
            return False
        self._accelerators = accelerators
        self._meter = self._sensors.meter(accelerators, remote=questions[0]["memory_source"] == UNSEEN)
        self._gpus = watch_gpus(accelerators)
        return True

    def _sample_energy(self) -> None:
        now_s = time.monotonic()
        self._due_s["energy"] = now_s + max(_ENERGY_EVERY_S, (now_s - self._start_s) * _ENERGY_THINNING)
        if self._meter and self._meter.active:
            self._meter.sample()

    def _read_memory(self) -> list[TreeReading]:
        began_in_step, began_s = self._in_step(), time.time()
        trees = {rank: tree for rank, pid in self._pids.items() if (tree := self._read_tree(pid))}
        if not self._measuring:
            self._early_mib += [(began_s, rank, tree.rss_mib) for rank, tree in trees.items()]
        if self._measuring and began_in_step and self._in_step():
            for rank, tree in trees.items():
                self._tree_peaks_mib[rank] = max(tree.rss_mib, self._tree_peaks_mib.get(rank, 0.0))
            if self._nvml_memory and self._gpus:
                used = self._gpus.process_memory_mib({pid for tree in trees.values() for pid in tree.pids})
                if used is not None:
                    self._nvml_peak_mib = max(used, self._nvml_peak_mib or 0.0)
        return list(trees.values())

    def _write_series(self, trees: list[TreeReading]) -> None:
        now_s = time.monotonic()
        if not trees:
            return
        self._due_s["series"] = now_s + max(_SERIES_EVERY_S, (now_s - self._start_s) * _SERIES_THINNING)
        values = {"process_rss_mib": sum(tree.rss_mib for tree in trees)}
        cpu_s = sum(tree.cpu_s for tree in trees)
        if self._last_cpu and now_s - self._last_cpu[0] > 0.2 and cpu_s >= self._last_cpu[1]:
            values["process_cpu_percent"] = 100 * (cpu_s - self._last_cpu[1]) / (now_s - self._last_cpu[0])
        self._last_cpu = (now_s, cpu_s)
        if self._meter and self._meter.active:
            values |= self._meter.recent_power_w()
        if self._gpus:
            values |= self._gpus.sample({pid for tree in trees for pid in tree.pids})
        self._record(Sample(self._node, round(time.time(), 3), values, trial=self._trial))
