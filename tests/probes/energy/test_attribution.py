"""From readings to metrics, on a simulated clock, against energies known exactly."""

import json
import random
from statistics import fmean, stdev

import pytest

from mlflow_bench.probes.energy.sensors import Meter, Selection
from mlflow_bench.probes.energy.source import Source
from mlflow_bench.probes.energy.trace import counter_rate, gauge_mean
from mlflow_bench.results.energy import energy_summary

WATTS = {"forward": 600, "backward": 650, "optimizer": 300}
LOOPS = [
    ("step", None, ["forward", "backward", "optimizer"]),
    ("backward", "forward", ["forward", "backward"]),
    ("optimizer", None, ["optimizer"]),
    ("forward", None, ["forward"]),
]


class Simulation:
    """A card that publishes its readings every 100 ms, and a runner that polls late by up to 10 ms."""

    def __init__(self, seed, kind):
        self.random = random.Random(seed)
        self.now_s = 0.0
        self.watts = 0.0
        self.history = [(0.0, 0.0)]
        self.counter_j = self.average_w = 0.0
        self.tick_s = self.random.uniform(0, 0.1)
        self.poll_s = self.random.uniform(0, 0.05)
        source = {
            "counter": Source("sim", kind, lambda: self.counter_j, 5000),
            "instant": Source("sim", kind, lambda: self.watts, 5000, is_counter=False),
            "average": Source("sim", kind, lambda: self.average_w, 5000, is_counter=False, lag_s=1),
        }[kind]
        self.meter = Meter(Selection([source], labels=[kind]), {}, clock=lambda: self.now_s)

    def run(self, watts, length_s):
        self.watts, end_s = watts, self.now_s + length_s
        while self.now_s < end_s:
            next_s = min(end_s, self.tick_s, self.poll_s)
            total_j = self.history[-1][1] + watts * (next_s - self.now_s)
            self.now_s = next_s
            self.history.append((next_s, total_j))
            if next_s == self.tick_s:
                then_s, then_j = next((each for each in reversed(self.history) if each[0] < next_s - 0.999), (-1, 0))
                self.counter_j, self.average_w = total_j, (total_j - then_j) / (next_s - then_s)
                self.tick_s += 0.1
            if next_s == self.poll_s:
                self.meter.sample()
                self.poll_s += 0.05 + self.random.uniform(0, 0.01)

    def measure(self, times_s):
        windows = []
        for label, minus, stages in LOOPS:
            self.run(70, self.random.uniform(0, 0.5))
            start_s, count = self.now_s, 0
            while self.now_s - start_s < 5:
                for stage in stages:
                    self.run(WATTS[stage], times_s[stage])
                count += 1
            windows.append({"label": label, "minus": minus, "start_s": start_s, "end_s": self.now_s, "count": count})
        return energy_summary([json.loads(json.dumps(self.meter.report(windows)))]).metrics


@pytest.mark.parametrize("kind", ["counter", "average"])
@pytest.mark.parametrize("scale", [0.1, 1, 10, 100])
def test_a_step_is_within_3_percent_and_each_stage_within_10(kind, scale):
    times_s = {"forward": 0.033 * scale, "backward": 0.067 * scale, "optimizer": 0.013 * scale}
    truth_j = {stage: WATTS[stage] * times_s[stage] for stage in WATTS}
    for seed in range(15):
        metrics = Simulation(seed, kind).measure(times_s)
        assert metrics["energy_j_per_step"] == pytest.approx(sum(truth_j.values()), rel=0.03)
        for stage in WATTS:
            assert metrics[f"{stage}_energy_j"] == pytest.approx(truth_j[stage], rel=0.10)
            assert metrics[f"{stage}_power_w"] == pytest.approx(WATTS[stage], rel=0.10)


def test_instant_power_scatters_but_has_no_bias():
    # A hundred readings of a power whose deviation is 18% of its mean: about 2% each window.
    times_s = {"forward": 0.033, "backward": 0.067, "optimizer": 0.013}
    ratios = [Simulation(seed, "instant").measure(times_s)["energy_j_per_step"] / 67.25 for seed in range(60)]
    assert fmean(ratios) == pytest.approx(1, abs=0.01)
    assert stdev(ratios) < 0.03


def test_recent_power_follows_the_last_second():
    simulation = Simulation(0, "counter")
    assert simulation.meter.recent_power_w() == {}
    for watts in (600, 100):
        simulation.run(watts, 1.2)
        assert simulation.meter.recent_power_w() == pytest.approx({"sim_host_power_w": watts}, rel=0.1)


def test_what_ran_before_the_window_is_not_counted():
    # 5000 W until 1.0 s, then 100 W. The update at 1.05 s still holds 50 ms of the former.
    ticks = [(0.95, 0.0), (1.05, 255.0), *((1.05 + n / 10, 255.0 + 10 * n) for n in range(1, 20))]
    assert counter_rate(ticks, 1.0, 3.0) == pytest.approx(100)


def test_a_counter_that_stops_early_gives_nothing():
    readings = [(n / 20, min(n, 30) * 5.0) for n in range(100)]
    assert counter_rate(readings, 0, 5) is None
    assert counter_rate(readings, 0, 1.5) == pytest.approx(100)


def test_a_window_of_a_few_updates_gives_nothing():
    readings = [(n / 20, n // 2 * 10.0) for n in range(100)]
    assert counter_rate(readings, 1.0, 1.4) is None


def test_a_level_is_weighted_by_time_and_not_by_readings():
    readings = [(n / 100, 100.0) for n in range(101)] + [(1.0, 300.0), (2.0, 300.0)]
    assert gauge_mean(readings, 0, 2) == pytest.approx(200)
    assert gauge_mean(readings, 0, 1, lag_s=1) is None
