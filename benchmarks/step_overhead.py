"""A torch step under the harness, probes on, over the same step in a bare script. Run it while nothing else runs.

python benchmarks/step_overhead.py

A machine drifts by more than the harness costs, so the two take turns, a block of steps each. During the
script's turn the runner and its worker are stopped, and the other way round. Each pair is two new processes.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

HERE = str(Path(__file__).absolute())
WARMUP, BLOCK, BLOCKS, PAIRS = 10, 20, 15, 16


def training_step():
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(6)))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(256, 512)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def bare_script() -> None:
    step = training_step()
    for _ in range(WARMUP):
        step()
    print(flush=True)
    for _ in sys.stdin:
        start_s = time.perf_counter()
        for _ in range(BLOCK):
            step()
        print(1000 * (time.perf_counter() - start_s) / BLOCK, flush=True)


if sys.argv[1:] == ["bare"]:
    sys.exit(bare_script())

from scratch import COMMAND, ratio, scratch  # noqa: E402

from mlflow_bench import Trial, workload  # noqa: E402


@dataclass(frozen=True)
class Config:
    pass


@workload(steps=BLOCK * BLOCKS, warmup=WARMUP, rounds=1, threads=2, preload=["torch", "torch._dynamo"])
def train(config: Config, trial: Trial) -> None:
    work = training_step()
    with socket.socket(socket.AF_UNIX) as turns:
        turns.connect("turns")
        for step in trial.steps():
            if step.measured and (step.index - WARMUP) % BLOCK == 0:
                with step.untimed():
                    turns.sendall(b"%d" % os.getpid())
                    turns.recv(1)
            work()


def send(number: int, *pids: int) -> None:
    for pid in pids:
        os.kill(pid, number)


def pair(listener: socket.socket) -> tuple[float, float]:
    """The mean step of the script and of the harness, in ms."""
    env = os.environ | {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "bufsize": 0}
    blocks_ms = []
    with (
        subprocess.Popen([sys.executable, HERE, "bare"], env=env, **pipes) as script,
        subprocess.Popen([*COMMAND, "run", HERE, "--offline", "--output=r.json"], **pipes) as runner,
        listener.accept()[0] as turns,
    ):
        script.stdout.readline()
        while worker := turns.recv(16):
            send(signal.SIGSTOP, runner.pid, int(worker))
            try:
                send(signal.SIGCONT, script.pid)
                script.stdin.write(b"\n")
                blocks_ms.append(float(script.stdout.readline()))
                send(signal.SIGSTOP, script.pid)
            finally:
                send(signal.SIGCONT, runner.pid, int(worker))
            turns.sendall(b"\n")
        script.kill()
        runner.communicate()
    if runner.returncode:
        sys.exit(f"mlflow-bench run ended with status {runner.returncode}")
    return fmean(blocks_ms), json.loads(Path("r.json").read_text())["variants"][0]["metrics"]["step_ms"]


if __name__ == "__main__":
    with scratch(), socket.create_server("turns", family=socket.AF_UNIX) as listener:
        listener.settimeout(120)
        bare_ms, harness_ms = zip(*(pair(listener) for _ in range(PAIRS)), strict=True)
    print(f"harness over a bare script ({fmean(bare_ms):.1f} ms): {ratio(bare_ms, harness_ms, 1.02)}")
