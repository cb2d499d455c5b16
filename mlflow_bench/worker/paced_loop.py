"""The order of a trial's steps: warm-up, measured steps in turn with other trials, then energy."""

from __future__ import annotations

import resource
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow_bench.errors import Refusal
from mlflow_bench.record.events import Beat, NoWindow
from mlflow_bench.record.worker_jobs import VisibleSettings
from mlflow_bench.worker import ranks
from mlflow_bench.worker.channel import Channel
from mlflow_bench.worker.host_memory import lifetime_peak_mib
from mlflow_bench.worker.loop import MIN_TIMED_SHARE, Loop, Window, sustain
from mlflow_bench.worker.step import Step

# Those of a progress bar and of torch.compile do none of a step's work.
_HARMLESS_THREADS = {"TMonitor", "InductorSubproc", "subproc_worker_timer"}


def _other_threads() -> int:
    """Python threads that may work between steps."""
    return sum(
        thread is not threading.current_thread() and _HARMLESS_THREADS.isdisjoint((thread.name, type(thread).__name__))
        for thread in threading.enumerate()
    )


@dataclass(frozen=True)
class _Activity:
    """A reading of this process's clocks. Two of them tell how long it was idle.

    Attributes:
        busy_s: By thread, its time on a CPU or in the queue for one. 0 stands for all threads that are not listed.
        blocked: How often a thread has gone to sleep.
        reaped: It grows when a child has ended.
    """

    at_s: float
    busy_s: dict[int, float]
    blocked: int
    reaped: int

    @classmethod
    def read(cls) -> _Activity:
        own = threading.get_native_id()
        cpu_s, queued_s = {}, {}
        for task in Path("/proc/self/task").glob("*"):  # Only Linux has it.
            with suppress(OSError, ValueError):
                on_cpu_ns, queued_ns, _ = map(int, (task / "schedstat").read_bytes().split())
                cpu_s[int(task.name)], queued_s[int(task.name)] = on_cpu_ns / 1e9, queued_ns / 1e9
        cpu_s[own] = time.thread_time()
        cpu_s[0] = time.process_time() - sum(cpu_s.values())
        return cls(
            time.monotonic(),
            {thread: each + queued_s.get(thread, 0.0) for thread, each in cpu_s.items()},
            resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw,
            resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt,
        )

    def idle_s(self, earlier: _Activity) -> float:
        # A program that was started and ended since then had no pause in which to hide a wait.
        if self.blocked == earlier.blocked or self.reaped != earlier.reaped:
            return 0.0
        spent_s = {thread: each - earlier.busy_s.get(thread, 0.0) for thread, each in self.busy_s.items()}
        own_s, other_s = spent_s.pop(threading.get_native_id()), max(spent_s.values())
        # A pool's threads work beside this one, as torch's do. One that does far more was handed the work, as MLX's is.
        busy_s = own_s + other_s if other_s > 1.25 * own_s else max(own_s, other_s)
        return max(self.at_s - earlier.at_s - busy_s, 0.0)


class PacedLoop(Loop):
    """The runner says when a step may begin."""

    step_type = Step

    def __init__(self, channel: Channel, settings: VisibleSettings) -> None:
        super().__init__(channel.emit, settings.warmup, settings.steps)
        self._channel = channel
        self._shared = settings.world_size > 1
        self._lockstep = False
        self._first_pause = 1
        self._watched_from: _Activity | None = None
        self._window = Window("step")
        self._window_s = 0.0
        self._extra_pass = False
        self._has_step_window = False
        self._beat_s = 0.0
        self._set_up_peak_mib = 0.0
        self._warmup_began_s = 0.0

    def more(self) -> bool:
        return self.done < self._warmup + self._steps or self._extra_pass

    def begin(self) -> Step:
        if self._open is not None:
            raise Refusal("a step began before the last one ended; call step.end() first")
        if not self.more():
            raise Refusal(f"all {self.done} steps are done; ask trial.more() before trial.begin_step()")
        self._settle_device()
        position = self.done - self._warmup
        if self._warmup and not self.done:
            self._set_up_peak_mib, self._warmup_began_s = lifetime_peak_mib(), time.time()
            self.peaks.start(self.device)
        if position == 0:
            if self._warmup:
                self.peaks.end_warmup(self.device)
            peak_mib = max(self._set_up_peak_mib, self.peaks.warmup_mib.get("rss", 0.0), lifetime_peak_mib())
            state = {"peak_rss_mib": peak_mib, **self._background()}
            state["warmup_began_s"] = self._warmup_began_s
            state["only_children"] = self.only_children
            answer = self._channel.ask("ready", **state, **self._device_fields())
            self._lockstep = answer["lockstep"]
            self._first_pause = answer.get("first_turn_steps", 1)
            self.peaks.start(self.device)
        elif self._first_pause <= position < self._steps and self._lockstep:
            self._channel.ask("turn", **self._background())
        # The very first step waits for imports and for files.
        if self.done and not self._watched_from and (position < 0 or (self._lockstep and position < self._steps)):
            self._watched_from = _Activity.read()
        if self._shared:
            self.emit(Beat(at_barrier=True))
            ranks.barrier()
            self.device.synchronize()
        if position in (0, self._steps):
            self._window = Window("step")
        if position < 0:
            self._open = self.step_type(self, self.done, "warmup")
        else:
            phase = "measured" if position < self._steps else "energy"
            self._open = self.step_type(self, self._warmup + position % self._steps, phase)
        return self._open

    def ended(self, step: Step, record: dict[str, Any]) -> None:
        self._open = None
        self._searching = False
        self.done += 1
        self._window.add(record["time_ms"] / 1000, record.get("values", {}).get("tokens", 0.0))
        if step.phase == "energy":
            self._beat()
            if not self._window.wants_more(self._window_s):
                self._extra_pass = False
                self._close_step_window()
            return
        self._emit_step(step, record)
        if self.done == self._warmup + self._steps:
            self._finish_measuring()

    def take_back(self, step: Step) -> None:
        self._abandon_extra_pass()

    def repeat(self, label: str, work: Callable[[], object], minus: str | None) -> None:
        if self.done < self._warmup + self._steps:
            raise Refusal("trial.repeat belongs after the loop over the steps")
        if not self._window_s or (label == "step" and self._has_step_window):
            return

        def one_pass() -> None:
            work()
            self.device.synchronize()
            self._beat()

        one_pass()
        ranks.barrier()
        window = Window(label, minus)
        sustain(window, one_pass, self._window_s)
        self.emit(window.event())

    def close(self) -> None:
        """Fewer steps than were asked for is a failure, never a shorter benchmark."""
        if self.done < self._warmup + self._steps:
            raise Refusal(
                f"the workload ended after {self.done} of {self._warmup} warm-up + {self._steps} measured steps; "
                "let the loop over trial.steps() run to its end"
            )
        if self._extra_pass:
            self._abandon_extra_pass()

    def _background(self) -> dict[str, Any]:
        """Tell the runner how idle the steps since the last question were, and what else is alive."""
        earlier, self._watched_from = self._watched_from, None
        idle_s = watched_s = 0.0
        if earlier:
            now = _Activity.read()
            idle_s, watched_s = now.idle_s(earlier), now.at_s - earlier.at_s
        return {"threads": _other_threads(), "idle_s": idle_s, "watched_s": watched_s}

    def _abandon_extra_pass(self) -> None:
        self._open, self._extra_pass = None, False
        self._no_window("the workload stopped before the energy window was full")

    def _finish_measuring(self) -> None:
        background = self._background()
        self.peaks.read(self.device)
        fields = self._device_fields()
        self._emit_memory(fields)
        answer = self._channel.ask("measured", **fields, **background)
        self._window_s = ranks.largest(answer["energy_window_s"])
        if not self._window_s:
            return
        # Turns taken with other trials make the measured steps useless as a window, and as a guide to one.
        if ranks.largest(not answer["sampled"] or self._window.length_s < self._window_s):
            self._extra_pass = True
        else:
            self._close_step_window()

    def _close_step_window(self) -> None:
        share = -ranks.largest(-self._window.timed_share)
        if share >= MIN_TIMED_SHARE:
            self._has_step_window = True
            self.emit(self._window.event())
        else:
            self._no_window(
                f"{1 - share:.0%} of the loop is untimed work, which a sensor cannot tell from the step; "
                'give the timed work to trial.repeat("step", ...)'
            )

    def _no_window(self, reason: str) -> None:
        self.emit(NoWindow(reason))

    def _beat(self) -> None:
        """Show progress to the time limit, at most ten times a second."""
        if (now_s := time.monotonic()) - self._beat_s > 0.1:
            self._beat_s = now_s
            self.emit(Beat())
