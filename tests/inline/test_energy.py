"""Energy of a tracked loop, from the stand-in for NVIDIA's library."""

import shutil
import sys

import pytest

from tests.support import nvml
from tests.support.scripts import local_results, python

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="builds a Linux library")

SCRIPT = """
    import time, mlflow_bench

    for name, gap_s, count in (("sustained", 0, 10), ("gaps", 0.1, 7), ("short", 0, 2)):
        with mlflow_bench.track(name, warmup=0, sensors="nvml:0", energy_window=1.5, offline=True) as trial:
            for _ in range(count):
                step = trial.begin_step()
                time.sleep(0.3)
                step.log(tokens=10)
                step.end()
                time.sleep(gap_s)
"""


def test_only_a_sustained_stretch_of_steps_gives_energy(bench, tmp_path):
    card = nvml.StandIn(nvml.build(tmp_path), tmp_path / "state")
    card.set(0, watts=200)
    python(bench, bench.write("loop.py", SCRIPT), env=card.env)
    sustained, *others = [result.variant() for result in local_results(bench)]
    assert sustained.metrics["power_w"] == pytest.approx(200, rel=0.1)
    assert sustained.metrics["energy_j_per_step"] == pytest.approx(0.2 * sustained.metrics["step_ms"], rel=0.15)
    assert sustained.metrics["energy_j_per_token"] == pytest.approx(sustained.metrics["energy_j_per_step"] / 10)
    assert len(others) == 2
    for variant in others:
        assert "energy_j_per_step" not in variant.metrics and "longest stretch" in variant.no_energy_reason
