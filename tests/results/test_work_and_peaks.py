"""Samples, the time outside all stages and peaks of memory, from real trials."""

import pytest

import mlflow_bench

SOURCE = """
    import time
    from dataclasses import dataclass
    from mlflow_bench import workload

    @dataclass
    class Config:
        pass

    @workload(steps=2, warmup=1, rounds=2, sensors="none")
    def mine(config: Config, trial):
        for step in trial.steps():
            held = b"x" * ((200 if step.index == 0 else 20 + 60 * trial.round) << 20)
            del held
            with step.stage("outer"), step.stage("inner"):
                time.sleep(0.01)
            step.record_stage("elsewhere", 0.001)
            step.log(samples=8)
    """


def test_samples_give_a_rate_nested_stages_count_once_and_a_peak_is_the_highest(inside):
    variant = mlflow_bench.run(inside.write("mine.py", SOURCE), offline=True).variant()
    metrics = variant.metrics
    assert metrics["samples_per_s"] == pytest.approx(8000 / metrics["step_ms"])
    assert metrics["other_ms"] == pytest.approx(metrics["step_ms"] - metrics["outer_ms"] - 0.001)
    low, high = variant.by_round("peak_memory_mib").values()
    assert metrics["peak_memory_mib"] == high == pytest.approx(low + 60, abs=5)
    assert metrics["warmup_peak_memory_mib"] == pytest.approx(low + 180, abs=5)
