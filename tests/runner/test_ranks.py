"""Real torchrun, with gloo."""

import pytest

from tests.support.bench import is_alive
from tests.support.server import free_port

pytest.importorskip("torch")

WORKLOAD = """
    import os, time
    from dataclasses import dataclass
    from mlflow_bench import workload

    @dataclass
    class Config:
        fault: str = "none"

    @workload(distributed=True, steps=3, warmup=1, rounds=1, device="cpu")
    def together(config: Config, trial):
        import torch
        trial.use_torch()
        with open("pids", "a") as file:
            print(os.getpid(), os.getppid(), file=file)
        held = b"1" * (100 * 2**20 * trial.rank)
        for step in trial.steps():
            if trial.rank == 1 and step.index == 2:
                if config.fault == "die":
                    os.kill(os.getpid(), 11)
                if config.fault == "raise":
                    raise ValueError("only here")
                if config.fault == "hang":
                    time.sleep(3600)
            total = torch.ones(1)
            torch.distributed.all_reduce(total)
            time.sleep(0.05 * trial.rank)
            step.log(tokens=10, loss=total)
"""


def check_two_ranks(variant):
    metrics = variant["metrics"]
    assert (metrics["final_loss"], metrics["tokens"]) == (2, 20)
    assert metrics["step_ms_min"] >= 50
    assert metrics["rank/1/peak_rss_mib"] == metrics["peak_rss_mib"]
    assert metrics["rank/1/peak_rss_mib"] - metrics["rank/0/peak_rss_mib"] == pytest.approx(100, abs=15)
    assert len(variant["rounds"][0]["steps"]["rank_spread_ms"]) == 3


def survivors(bench):
    return [pid for pid in map(int, (bench.folder / "pids").read_text().split()) if is_alive(pid)]


def test_a_rank_that_dies_or_raises_is_named_and_leaves_no_process(bench):
    outcome = bench.run(bench.write("w.py", WORKLOAD), "--nproc-per-node=2", "--vary=fault=none,die,raise", code=1)
    check_two_ranks(outcome.variant("fault=none"))
    assert outcome.variant("fault=die")["reason"].startswith("rank 1 was killed by SIGSEGV")
    assert outcome.variant("fault=raise")["reason"].startswith("rank 1: ValueError: only here")
    assert survivors(bench) == []


def test_a_rank_that_hangs_is_named_and_not_the_one_that_waits_for_it(bench):
    outcome = bench.run(bench.write("w.py", WORKLOAD), "--nproc=2", "--fault=hang", "--timeout=30", code=1)
    assert outcome.variant("default")["reason"].startswith("timeout: rank 1 hung")
    assert survivors(bench) == []


def test_lockstep_is_refused(bench):
    assert (
        "use schedule=sequential"
        in bench.run(bench.write("w.py", WORKLOAD), "--nproc=2", "--schedule=lockstep", code=2).text
    )


def test_two_nodes_give_one_result(bench):
    path = bench.write("w.py", WORKLOAD)
    options = [
        "--nnodes=2",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
        "--vary=fault=die,none",
        "--exclusive=false",
    ]
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    with bench.start("run", path, *options, "--node_rank=1", env=env) as other:
        try:
            outcome = bench.run(path, *options, code=1, env=env)
            assert other.wait(60) == 0
        finally:
            other.kill()
    check_two_ranks(outcome.variant("fault=none"))
    assert outcome.variant("fault=die")["reason"].startswith("rank 1 was killed by SIGSEGV")
    assert len(bench.folders()) == 1
    assert survivors(bench) == []
