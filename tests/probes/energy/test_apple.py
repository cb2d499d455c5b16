"""Apple's rails, each at its own pace, and a library that crashes."""

import math
import random
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from mlflow_bench.probes import isolation
from mlflow_bench.probes.cards.card import Unavailable
from mlflow_bench.probes.energy import apple, sensors
from mlflow_bench.probes.energy.sensors import open_sensors
from mlflow_bench.results.energy import energy_summary
from tests.support.apple_stand_in import zeus_apple_silicon as stand_in
from tests.support.bench import TOY, is_alive, wait_for
from tests.support.scripts import local_results, python

FOLDER = str(Path(stand_in.__file__).parent)
BUSY_W, IDLE_W = sum(stand_in.BUSY_W.values()), sum(stand_in.IDLE_W.values())
GPU = [{"kind": "apple", "name": "Apple GPU"}]


class Mac:
    """On a simulated clock, with uneven polls. `stuck` holds the values of counters that do not move."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.now_s, self.busy_since_s, self.stuck = self.chance.uniform(100, 200), math.inf, {}

    def monotonic(self):
        return self.now_s

    def sleep(self, seconds):
        self.now_s += seconds * self.chance.uniform(1, 1.5)

    def get_cumulative_energy(self):
        return SimpleNamespace(**vars(stand_in.report(self.now_s, self.busy_since_s)) | self.stuck)

    def trial(self, accelerators, window_s=5.0, idle=True):
        found = open_sensors("apple")
        if idle:
            found.measure_idle()
        meter = found.meter(accelerators)
        meter._clock = self.monotonic
        start_s = self.busy_since_s = self.now_s
        while self.now_s - start_s < max(window_s, meter.shortest_window_s):
            meter.sample()
            self.sleep(0.05)
        self.window_s, self.recent = self.now_s - start_s, meter.recent_power_w()
        window = {"label": "step", "minus": None, "start_s": start_s, "end_s": self.now_s, "count": 10}
        return energy_summary([meter.report([window])])


@pytest.fixture
def mac(install, monkeypatch):
    def make(seed=0):
        mac = Mac(seed)
        install("zeus_apple_silicon", SimpleNamespace(AppleEnergyMonitor=lambda: mac))
        monkeypatch.setattr(sensors, "time", mac)
        return mac

    return make


@pytest.mark.parametrize("accelerators", [[], GPU], ids=["cpu", "gpu"])
def test_slow_rails_are_right_wherever_their_updates_fall(mac, accelerators):
    for seed in range(100):
        chip = mac(seed)
        metrics = chip.trial(accelerators).metrics
        assert (metrics["power_w"], metrics["idle_power_w"]) == pytest.approx((BUSY_W, IDLE_W), rel=0.02)
        assert chip.recent["apple_host_power_w"] == pytest.approx(BUSY_W, rel=0.02)
        assert 9 < chip.window_s < 10


def test_quick_rails_cost_no_more_time(mac, monkeypatch):
    monkeypatch.setattr(stand_in, "PERIOD_S", 0.001)
    chip = mac()
    start_s = chip.now_s
    assert chip.trial(GPU).metrics["power_w"] == pytest.approx(BUSY_W, rel=0.01)
    assert chip.now_s - start_s < 1.5 + 5 + 0.2


@pytest.mark.parametrize(
    ("stuck", "chip_name", "reason"),
    [
        ({"cpu_total_mj": 123_456}, "Apple M5", "the cpu rail of apple is frozen"),
        ({"dram_mj": 123_456}, "Apple M5", "the dram rail of apple is frozen"),
        ({"cpu_total_mj": None}, "Apple M9", "CPU energy is not reported"),
        ({}, "Apple M3 Ultra", "only one of an Ultra chip's two dies"),
    ],
)
def test_without_a_sound_cpu_counter_only_the_gpu_is_counted(mac, monkeypatch, stuck, chip_name, reason):
    monkeypatch.setattr(apple.host, "cpu_name", lambda: chip_name)
    summaries = []
    for accelerators in (GPU, []):
        chip = mac()
        chip.stuck = stuck
        summaries.append(chip.trial(accelerators))
    on_gpu, on_cpu = summaries
    assert on_gpu.metrics["power_w"] == pytest.approx(stand_in.BUSY_W["gpu_mj"], rel=0.02)
    assert on_gpu.source == "apple gpu (the GPU alone)"
    assert on_cpu.metrics == {} and reason in on_cpu.reason


@pytest.mark.parametrize(("field", "rail", "idle"), [("cpu_total_mj", "cpu", False), ("gpu_mj", "gpu", True)])
def test_a_rail_that_freezes_in_a_trial_gives_no_figure(mac, field, rail, idle):
    chip = mac()
    chip.stuck = {field: 123_456}
    summary = chip.trial(GPU, window_s=10, idle=idle)
    assert summary.metrics == {}
    assert f"the {rail} rail of apple is frozen" in summary.reason


def test_a_gpu_that_is_off_is_no_frozen_rail_in_a_trial_on_the_cpu(mac):
    chip = mac()
    chip.stuck = {"gpu_mj": 123_456}
    assert chip.trial([]).metrics["power_w"] == pytest.approx(BUSY_W - stand_in.BUSY_W["gpu_mj"], rel=0.02)


def test_a_window_too_short_for_a_rail_gives_no_figure(mac):
    summary = mac().trial(GPU, window_s=4, idle=False)
    assert summary.metrics == {}
    assert "the cpu rail of apple gave too few new readings in the window; raise energy_window" in summary.reason


WORKLOAD = """
    import os, pathlib, time
    from dataclasses import dataclass
    from mlflow_bench import workload

    @dataclass
    class Config:
        pass

    @workload()
    def work(config: Config, trial):
        pathlib.Path(os.environ["STAND_IN_BUSY"]).write_text(str(time.monotonic()))
        for step in trial.steps():
            time.sleep(0.25)
"""


def test_the_command_lengthens_its_windows_for_slow_rails(bench):
    env = {"PYTHONPATH": FOLDER, "STAND_IN_BUSY": str(bench.folder / "busy")}
    run = bench.run(
        bench.write("work.py", WORKLOAD), "--sensors=apple", "--rounds=1", "--steps=3", "--warmup=0", env=env
    )
    [variant] = run.result["variants"]
    assert variant["metrics"]["power_w"] == pytest.approx(BUSY_W, rel=0.05)
    assert variant["metrics"]["idle_power_w"] == pytest.approx(IDLE_W, rel=0.05)


def test_a_benchmark_outlives_a_library_that_crashes(bench):
    env = {"PYTHONPATH": FOLDER, "STAND_IN_FAULT": "crash at reading 3"}
    run = bench.run(TOY, "--sensors=apple", "--rounds=1", "--energy_window=1", env=env)
    for variant in run.result["variants"]:
        assert variant["status"] == "finished" and "power_w" not in variant["metrics"]
        assert "zeus-apple-silicon crashed" in variant["no_energy_reason"]


def test_a_users_training_outlives_a_library_that_crashes(bench):
    script = """
        import mlflow_bench

        with mlflow_bench.track("mine", warmup=0, sensors="apple", offline=True) as trial:
            for _ in range(3):
                trial.begin_step().end()
    """
    python(bench, bench.write("loop.py", script), env={"PYTHONPATH": FOLDER, "STAND_IN_FAULT": "crash at start"})
    [variant] = [result.variant() for result in local_results(bench)]
    assert variant.status == "finished"
    assert "zeus-apple-silicon crashed" in variant.no_energy_reason


def test_a_library_that_hangs_is_ended_and_not_asked_again(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setenv("STAND_IN_FAULT", "hang at reading 1")
    monkeypatch.setattr(isolation, "_ANSWER_S", 0.2)
    report = isolation.Isolated("the library", apple.Report)
    for _ in range(2):
        with pytest.raises(Unavailable, match="the library gave no answer"):
            report.call("rails_j")
    wait_for(lambda: not is_alive(report._pid), 30)


def test_the_librarys_process_is_no_child_of_ours_and_ends_with_its_user(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    report = isolation.Isolated("the library", apple.Report)
    pid = report._pid
    assert sorted(report.call("rails_j")) == ["cpu", "dram", "gpu"]
    assert pid not in [child.pid for child in psutil.Process().children(recursive=True)]
    del report
    wait_for(lambda: not is_alive(pid), 30)
