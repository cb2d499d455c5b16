"""Each check passes on a sound harness, and fails on a fault that is planted in its workers."""

import os
import sys
import textwrap
import time

import pytest

from mlflow_bench.verify import accuracy, energy
from mlflow_bench.verify import runs as runs_module
from mlflow_bench.verify.runs import Runs, attempt
from tests.probes.conftest import nvml, nvml_library  # noqa: F401
from tests.support.bench import ROOT

pytestmark = pytest.mark.slow

LOADS = "mlflow_bench.workloads.known.loads"
SLEEPING = "loads.Python.small = lambda self, count: time.sleep(count / 1e6)\n"
ON_A_CARD = """
from tests.support import nvml
card = nvml.StandIn.from_environment()
loads.Python.__init__ = lambda self, trial: trial.use_external_gpus({nvml.accelerator(0)["uuid"]: "Stand-in GPU"})
"""


def slower_where(condition):
    return f"""
steps = Trial.steps
def slowed(trial):
    for step in steps(trial):
        time.sleep(0.03 if {condition} else 0)
        yield step
Trial.steps = slowed
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Makes a check, with `planted` run at the top of the workloads' file."""
    monkeypatch.setenv("MLFLOW_BENCH_LOCKS", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)

    def make(function, *arguments, planted=""):
        file = tmp_path / "planted.py"
        head = f"import time, {LOADS} as loads\nfrom {LOADS} import *\n"
        file.write_text(head + textwrap.dedent(planted))
        monkeypatch.setattr(runs_module, "_LOADS", file)
        return attempt(function, Runs(tmp_path), "it", "python", *arguments)

    return make


@pytest.fixture
def card(nvml, monkeypatch):  # noqa: F811
    if sys.platform != "linux":
        pytest.skip("the stand-in card needs Linux")
    for name, value in nvml.env.items():
        monkeypatch.setenv(name, value)
    nvml.set(0, watts=200, counter_j=5, true_j=5)
    return nvml


def test_a_clock_that_runs_fast_fails(check):
    fast = "from mlflow_bench.worker import step\nstep.perf_counter_ns = lambda: time.perf_counter_ns() * 3 // 2"
    [sound], [broken] = check(accuracy.check_times), check(accuracy.check_times, planted=fast)
    assert (sound.status, broken.status) == ("passed", "failed")
    assert broken.figures["step_error"] == pytest.approx(0.5, abs=0.05)


def test_a_stage_that_does_not_wait_for_the_device_fails(check):
    lazy = """
        loads.Python.large = lambda self, count: setattr(self, "done_s", time.monotonic() + count / 1000)
        loads.Python.wait = lambda self: time.sleep(max(0, self.done_s - time.monotonic()))
    """
    [found] = check(accuracy.check_times, planted=lazy)
    assert found.status == "failed" and found.figures["stage_error"] < -0.5


def test_a_peak_that_is_counted_twice_fails(check):
    twice = """
        from mlflow_bench.worker.host_memory import ResidentPeak
        read = ResidentPeak.read_mib
        ResidentPeak.read_mib = lambda self: 2 * read(self)
    """
    [sound], [broken] = check(accuracy.check_memory), check(accuracy.check_memory, planted=twice)
    assert (sound.status, broken.status) == ("passed", "failed")
    assert broken.figures["reported_mib"] == pytest.approx(1024, rel=0.02)


def test_energy_that_is_not_the_sensors_fails(check, card):
    jump = "table = Trial.table\nTrial.table = lambda *given: (table(*given), card.set(0, watts=300))"
    found, period = check(energy.check_energy, planted=SLEEPING + ON_A_CARD + jump)
    assert found.status == "failed"
    assert found.figures["direct_w"] == pytest.approx(200, rel=0.03)
    assert found.figures["power_error"] == pytest.approx(0.5, abs=0.05)
    assert (period.name, period.status) == ("period, nvml:0", "passed")
    assert period.figures["period_s"] == pytest.approx(0.1, abs=0.03)


def test_a_frozen_counter_fails(check, card):
    card.set(0, watts=0)
    found, period = check(energy.check_energy, planted=SLEEPING + ON_A_CARD)
    assert (found.status, period.status) == ("skipped", "failed")
    assert "too few new readings" in found.detail and period.figures == {"updates": 0}


def test_with_no_sensor_energy_is_skipped_with_the_reason(check, nvml):  # noqa: F811
    [found] = check(energy.check_energy)
    assert found.status == "skipped" and "no sensor" in found.detail


def test_probes_that_slow_the_measured_steps_fail(check):
    [found] = check(accuracy.check_probes, "none", planted=SLEEPING + slower_where("step.measured"))
    assert found.status == "failed" and found.figures["low"] > 1.05


@pytest.mark.parametrize("schedule", ["sequential", "lockstep"])
def test_a_schedule_that_favours_a_variant_fails(check, schedule):
    [found] = check(accuracy.check_noise, schedule, planted=SLEEPING + slower_where('trial.variant == "second"'))
    assert found.status == "failed" and "a difference where there is none" in found.detail


def test_a_trial_that_breaks_fails_with_its_reason(check):
    [found] = check(accuracy.check_memory, planted="loads.Python.allocate = lambda self, mib: 1 / 0")
    assert found.status == "failed" and "ZeroDivisionError" in found.detail


def test_a_check_that_outlasts_the_limit_is_cut_off_and_skipped(tmp_path):
    late = Runs(tmp_path, deadline_s=time.monotonic() + 1.5)
    [found] = attempt(accuracy.check_probes, late, "it", "python", "none")
    assert found.status == "skipped" and "3 minutes ran out" in found.detail
