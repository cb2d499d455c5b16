import pytest

from mlflow_bench.results.energy import energy_summary


def window(label, pass_s, power_w, percent=None, minus=None):
    return {
        "label": label,
        "minus": minus,
        "count": 50,
        "length_s": 50 * pass_s,
        "power_w": {"nvml_0": power_w},
        "utilization_percent": percent,
        "gpus": 1,
    }


def report(*windows, **changes):
    fields = {"labels": ["nvml counter"], "counted": ["nvml_0"], "idle_w": {"nvml_0": 60}, "reason": None}
    return fields | {"windows": list(windows)} | changes


STEP = window("step", 0.5, 200, 80)
FORWARD = window("forward", 0.1, 100, 60)
BACKWARD = window("backward", 0.4, 220, 90, minus="forward")


def test_every_key_of_a_step_and_its_stages():
    summary = energy_summary([report(STEP, BACKWARD, FORWARD)], tokens_per_step=1000)
    assert (summary.source, summary.reason) == ("nvml counter", None)
    assert summary.metrics == pytest.approx(
        {
            "energy_j_per_step": 100,
            "energy_j_per_token": 0.1,
            "power_w": 200,
            "gpu_utilization_percent": 80,
            "idle_power_w": 60,
            "forward_energy_j": 10,
            "forward_energy_j_per_token": 0.01,
            "forward_power_w": 100,
            "forward_gpu_utilization_percent": 60,
            "backward_energy_j": 78,
            "backward_energy_j_per_token": 0.078,
            "backward_power_w": 260,
            "backward_gpu_utilization_percent": 100,
            "energy_remainder_j": 12,
            "sensor/nvml_0_power_w": 200,
            "sensor/nvml_0_energy_j_per_step": 100,
            "sensor/nvml_0_idle_power_w": 60,
        }
    )


def test_nodes_are_summed():
    other = report(window("step", 0.5, 600, 20) | {"gpus": 3})
    metrics = energy_summary([report(STEP), other], tokens_per_step=100).metrics
    assert (metrics["energy_j_per_step"], metrics["energy_j_per_token"], metrics["power_w"]) == (400, 4, 800)
    assert metrics["gpu_utilization_percent"] == pytest.approx(35)
    assert (metrics["idle_power_w"], metrics["sensor/node1_nvml_0_power_w"]) == (120, 600)


@pytest.mark.parametrize("other", [report(reason="no sensor"), report()])
def test_a_node_without_energy_means_no_total(other):
    summary = energy_summary([report(STEP), other], tokens_per_step=100)
    assert summary.source is None and summary.reason
    assert all(key.startswith("sensor/node0_") for key in summary.metrics)


@pytest.mark.parametrize("tokens", [None, 0])
def test_what_is_unknown_is_absent(tokens):
    metrics = energy_summary([report(window("step", 0.5, 200), idle_w={})], tokens_per_step=tokens).metrics
    assert {key for key in metrics if "/" not in key} == {"energy_j_per_step", "power_w"}


@pytest.mark.parametrize("stages", [[BACKWARD], [FORWARD, window("backward", 0.11, 80, minus="forward")]])
def test_a_stage_that_cannot_be_told_from_its_partner_is_absent_with_the_remainder(stages):
    metrics = energy_summary([report(STEP, *stages)]).metrics
    assert metrics["energy_j_per_step"] == 100
    assert not [key for key in metrics if key.startswith("backward") or "remainder" in key]


def test_no_reports():
    assert energy_summary([]).reason == "the trial gave no sustained window"
