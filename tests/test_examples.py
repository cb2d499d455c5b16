"""The examples, run as their docstrings say."""

import pytest

from tests.support.bench import ROOT
from tests.support.scripts import local_results, python

pytest.importorskip("torch")


def logged(bench, example):
    text = python(bench, ROOT / "examples" / example)
    [result] = local_results(bench)
    assert result.passed and result.run_id in text
    return result


def test_workload(bench):
    result = logged(bench, "workload.py")
    assert [(each.name, each.stages) for each in result.variants] == [
        (name, ["forward", "backward"]) for name in ("plain", "fused")
    ]
    assert [each.agree for each in result.agreements] == [True]


def test_tracked_loop(bench):
    result = logged(bench, "tracked_loop.py")
    losses = bench.client().get_metric_history(result.variant().run_id, "step/loss")
    assert len(losses) == 2 * 20 - 3 and losses[-1].value < losses[0].value
    assert bench.client().get_run(result.run_id).info.run_name == "my run"


def test_trainer_callback(bench):
    pytest.importorskip("accelerate")
    result = logged(bench, "trainer_callback.py")
    tokens = bench.client().get_metric_history(result.variant().run_id, "step/tokens")
    assert [each.value for each in tokens] == [8 * 32] * 8
    assert "train_loss" in bench.client().get_run(result.run_id).data.metrics
