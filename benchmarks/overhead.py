"""What the harness costs. Run it while nothing else runs.

python benchmarks/overhead.py [step] [empty] [start] [many]
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from mlflow_bench import Trial, workload

COMMAND = [sys.executable, "-m", "mlflow_bench"]
WARMUP, STEPS, PAIRS = 10, 100, 8


@dataclass(frozen=True)
class Config:
    pass


def training_step():
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(6)))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(256, 512)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


@workload(steps=STEPS, warmup=WARMUP, rounds=1, threads=2, sensors="auto")
def train(config: Config, trial: Trial) -> None:
    step = training_step()
    for _ in trial.steps():
        step()


@workload(steps=10_000, rounds=1)
def empty(config: Config, trial: Trial) -> None:
    for _ in trial.steps():
        pass


def bare() -> None:
    step, times_ms = training_step(), []
    for _ in range(WARMUP + STEPS):
        start_s = time.perf_counter()
        step()
        times_ms.append(1000 * (time.perf_counter() - start_s))
    print(fmean(times_ms[WARMUP:]))


def run(name: str, *options: str) -> dict:
    target = f"{Path(__file__).absolute()}:{name}"
    subprocess.run([*COMMAND, "run", target, "--output=r.json", *options], check=True, capture_output=True)
    return json.loads(Path("r.json").read_text())["variants"][0]["metrics"]


def wall_s(work) -> float:
    start_s = time.perf_counter()
    work()
    return time.perf_counter() - start_s


def step_ratio() -> None:
    from mlflow_bench.analysis.intervals import paired

    env = os.environ | {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"}
    sides = {
        "bare": lambda: float(subprocess.check_output([sys.executable, Path(__file__).absolute(), "bare"], env=env)),
        "harness": lambda: run("train", "--offline")["step_ms"],
    }
    times = {name: [] for name in sides}
    for turn in range(PAIRS):
        for name in list(sides)[:: 1 if turn % 2 else -1]:
            times[name].append(sides[name]())
    estimate = paired(times["bare"], times["harness"])
    (low, high), bare_ms = estimate.interval, fmean(times["bare"])
    print(f"harness over a bare script ({bare_ms:.1f} ms): {estimate.ratio:.3f}, {low:.3f} to {high:.3f}")


def empty_step() -> None:
    print(f"an empty step: {1000 * run('empty', '--offline')['step_ms']:.1f} microseconds")


def start_up() -> None:
    for words in ([*COMMAND, "--help"], [*COMMAND, "list"], [sys.executable, "-c", "import mlflow"]):
        seconds = median(wall_s(lambda words=words: subprocess.check_output(words)) for _ in range(5))
        print(f"{words[-1]}: {seconds:.2f} s")


def many_steps() -> None:
    run("empty", "--steps=1")  # The store's tables are made once.
    small_s, large_s = (wall_s(lambda steps=steps: run("empty", f"--steps={steps}")) for steps in (10_000, 100_000))
    peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (2**20 if sys.platform == "darwin" else 1024)
    print(f"100,000 steps into SQLite: {large_s:.0f} s, {large_s / small_s:.1f} times 10,000; peak {peak_mib:.0f} MiB")


# `many` is first, so that no earlier child sets its peak.
PARTS = {"many": many_steps, "empty": empty_step, "start": start_up, "step": step_ratio}

if __name__ == "__main__":
    if sys.argv[1:] == ["bare"]:
        sys.exit(bare())
    if set(sys.argv[1:]) - PARTS.keys():
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ |= {"MLFLOW_BENCH_HOME": folder, "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
        for name, part in PARTS.items():
            if name in (sys.argv[1:] or PARTS):
                part()
