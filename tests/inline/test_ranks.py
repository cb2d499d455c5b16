"""A tracked loop on several ranks."""

import sys

import pytest

from mlflow_bench.inline.exchange import RankReport, merge
from mlflow_bench.record.events import Probes
from mlflow_bench.results.energy import energy_summary
from tests.support.scripts import local_results, python

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
TORCHRUN = """
    import contextlib, os, time
    import torch.distributed as dist
    import mlflow_bench

    rank = int(os.environ["RANK"])

    def loop(name, count, inside=lambda: None):
        with mlflow_bench.track(name, warmup=1, offline=True) as trial:
            inside()
            for step, _ in trial.over(range(count)):
                time.sleep(0.03 * rank)
                step.log(tokens=10 + rank, loss=rank)
            if name == "failing" and rank:
                raise ValueError("theirs")
        assert (trial.result is None) == bool(rank)

    loop("even", 4, lambda: dist.init_process_group("gloo"))
    dist.barrier()
    loop("uneven", 6 - 3 * rank)
    with contextlib.suppress(ValueError):
        loop("failing", 3)
    if rank == 0:
        loop("alone", 3)
    dist.barrier()
    loop("even", 2, dist.destroy_process_group)
"""
SPAWN = """
    import sys, torch
    import mlflow_bench

    def main(rank, folder):
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        with mlflow_bench.track("spawned", warmup=0, offline=True) as trial:
            for step, _ in trial.over(range(3)):
                step.log(tokens=1 + rank)
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()

    if __name__ == "__main__":
        torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
"""


def test_under_torchrun_each_block_is_one_benchmark(bench):
    pytest.importorskip("torch")
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    python(bench, *launch, bench.write("loop.py", TORCHRUN), env=LOOPBACK)
    even, uneven, failing, alone, again = [result.variant() for result in local_results(bench)]
    assert (even.metrics["tokens"], even.metrics["final_loss"], even.params["nproc"]) == (21, 0.5, 2)
    assert even.metrics["step_ms"] >= 30 and even.metrics["rank/1/peak_rss_mib"] > 0
    assert (even.params["steps"], again.params["steps"], again.metrics["tokens"]) == (3, 1, 21)
    assert uneven.rounds[0].steps["tokens"] == [21, 21] and "between 2 and 5 steps" in uneven.warnings[0]
    assert (failing.status, failing.reason) == ("failed", "rank 1: ValueError: theirs")
    assert (alone.metrics["tokens"], alone.params["nproc"]) == (10, 1) and "1 of 2 ranks" in alone.warnings[0]


def test_a_process_group_serves_without_torchrun(bench):
    pytest.importorskip("torch")
    python(bench, bench.write("loop.py", SPAWN), bench.folder, env=LOOPBACK)
    [result] = local_results(bench)
    assert result.variant().metrics["tokens"] == 3


def report(rank, host, watts, measured=10):
    window = {"label": "step", "minus": None, "count": 10, "length_s": 5.0, "utilization_percent": None, "gpus": 0}
    energy = {"labels": ["x"], "counted": list(watts), "windows": [window | {"power_w": watts}], "reason": None}
    probes = Probes(node=0, tree_peaks_mib={str(rank): 1.0}, nvml_peak_mib=None, children_cpu_s=0.0, energy=energy)
    return RankReport(rank, host, measured, "finished", None, probes)


@pytest.mark.parametrize(
    ("reports", "joules"),
    [
        ([report(0, "a", {"rapl_host": 100}), report(1, "a", {"rapl_host": 100})], 50),
        ([report(0, "a", {"nvml_0": 100}), report(1, "a", {"nvml_1": 300})], 200),
        ([report(0, "a", {"nvml_0": 100}), report(1, "b", {"nvml_0": 300})], 200),
        ([report(0, "a", {"nvml_0": 100}), report(1, "a", {"nvml_1": 300}, measured=4)], None),
    ],
)
def test_each_sensor_counts_once(reports, joules):
    merged = [event.energy for event in merge(reports, 2) if isinstance(event, Probes)]
    assert energy_summary(merged).metrics.get("energy_j_per_step") == joules
