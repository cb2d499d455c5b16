"""The runner's monitor, on a thread of the measured process."""

import os
import threading

from mlflow_bench.errors import Refusal
from mlflow_bench.inline.guard import explain
from mlflow_bench.inline.loop import OpenLoop
from mlflow_bench.probes.energy.sensors import POLL_S, open_sensors
from mlflow_bench.record.events import NoWindow, Probes
from mlflow_bench.runner.monitor import Monitor
from mlflow_bench.worker.loop import MIN_TIMED_SHARE

# After this long with no step, what child processes do is no longer counted as the steps' work.
_REST_S = 1.0
_PATIENCE_S = 10.0


class Sampler:
    """From `start` until the thread has ended, only the thread touches the monitor."""

    def __init__(self, loop: OpenLoop, rank: int, sensors: str, window_s: float) -> None:
        self._loop = loop
        self._window_s = window_s
        self._no_sensor: str | None = None
        try:
            opened = open_sensors(sensors)
        except Exception as error:
            self._no_sensor = explain(error)
            loop.guard.warn(f"energy is not measured: {self._no_sensor}")
            opened = open_sensors("none")
        self._monitor = Monitor(loop.emit, opened, 0, 0, {rank: os.getpid()}, loop.in_step)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._sample, name="mlflow-bench", daemon=True)

    def start(self) -> None:
        self._monitor.begin_measuring([self._loop.fields])
        self._thread.start()

    def close(self) -> Probes | None:
        if self._thread.ident is None:
            return None
        self._stop.set()
        self._thread.join(_PATIENCE_S)
        if self._thread.is_alive():
            raise Refusal(f"a sensor gave no answer for {_PATIENCE_S:.0f} s, so there is no energy figure")
        longest = self._loop.longest
        length_s = longest.length_s if longest else 0.0
        if self._no_sensor:
            self._loop.emit(NoWindow(self._no_sensor))
        elif self._monitor.has_sensor and length_s < self._window_s:
            reason = (
                f"the longest stretch that was {MIN_TIMED_SHARE:.0%} measured steps took {length_s:.1f} s, "
                f"and energy_window is {self._window_s:g} s; take more steps, with less work between them"
            )
            self._loop.emit(NoWindow(reason))
        return self._monitor.close([longest] if longest and length_s >= self._window_s else [])

    def _sample(self) -> None:
        loop, monitor, counting = self._loop, self._monitor, True
        with loop.guard:
            while not self._stop.wait(POLL_S) and loop.measuring:
                monitor.watch_devices([loop.fields])
                if counting != (loop.resting_s() < _REST_S):
                    counting = not counting
                    (monitor.begin_measuring if counting else monitor.end_measuring)([loop.fields])
                monitor.tick()
            if counting:
                monitor.end_measuring([loop.fields])
