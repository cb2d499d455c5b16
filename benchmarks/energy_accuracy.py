"""How far logged energy is from the truth, for stages shorter than the sensor's period.

    python benchmarks/energy_accuracy.py [--rounds 3] [--energy-window 5]

The real command reads a stand-in NVIDIA library through the real pynvml. The stand-in's counter moves every
100 ms, and its power follows the stage that a worker runs. It also keeps the exact integral: the truth.
The exit status is 1 if any round misses a target. Needs Linux and a C compiler.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from mlflow_bench import Trial, workload  # noqa: E402
from tests.support import nvml  # noqa: E402

IDLE_W = 70
STAGES = {"forward": (0.033, 600), "backward": (0.067, 650), "optimizer": (0.013, 300)}
TARGETS = {"step": 0.03, "forward": 0.10, "backward": 0.10, "optimizer": 0.10}


@dataclass(frozen=True)
class Config:
    pass


@workload(steps=40, warmup=1)
def staged(config: Config, trial: Trial) -> None:
    card = nvml.StandIn.from_environment()
    trial.use_external_gpus({nvml.accelerator(0)["uuid"]: "Stand-in GPU"})

    def run(*stages: str) -> None:
        for stage in stages:
            length_s, watts = STAGES[stage]
            card.set(0, watts=watts)
            time.sleep(length_s)
        card.set(0, watts=IDLE_W)

    for step in trial.steps():
        for stage in STAGES:
            true_j, counter_j = card.get(0, "true_j"), card.get(0, "counter_j")
            with step.stage(stage):
                run(stage)
            step.log(**{f"true_{stage}_j": card.get(0, "true_j") - true_j})
            step.log(**{f"boundary_{stage}_j": card.get(0, "counter_j") - counter_j})
    trial.repeat("backward", lambda: run("forward", "backward"), minus="forward")
    trial.repeat("optimizer", lambda: run("optimizer"))
    trial.repeat("forward", lambda: run("forward"))


def measure(folder: Path, window_s: float) -> dict[str, float]:
    card = nvml.StandIn(nvml.build(folder), folder / "cards")
    card.set(0, watts=IDLE_W)
    output = folder / "result.json"
    options = ["--rounds=1", "--offline=true", f"--energy_window={window_s}", f"--output={output}"]
    done = subprocess.run(
        [sys.executable, "-m", "mlflow_bench", "run", f"{Path(__file__).resolve()}:staged", *options],
        cwd=ROOT,
        env=os.environ | card.env | {"MLFLOW_BENCH_HOME": str(folder / "home")},
        capture_output=True,
        text=True,
    )
    metrics = json.loads(output.read_text())["variants"][0]["metrics"] if done.returncode == 0 else {}
    if "energy_j_per_step" not in metrics:
        sys.exit(f"the benchmark gave no energy:\n{done.stdout}{done.stderr}")
    for method in ("true", "boundary"):
        metrics[f"{method}_step_j"] = sum(metrics[f"{method}_{stage}_j"] for stage in STAGES)
    return metrics | {"step_energy_j": metrics["energy_j_per_step"]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--energy-window", type=float, default=5)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    rounds = []
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as folder:
            rounds.append(measure(Path(folder), arguments.energy_window))

    def worst(key: str, part: str) -> float:
        return max((metrics[key] / metrics[f"true_{part}_j"] - 1 for metrics in rounds), key=abs)

    print("| part | truth (J) | worst error | target | worst error, read at stage boundaries |")
    print("| --- | --- | --- | --- | --- |")
    errors = {part: worst(f"{part}_energy_j", part) for part in TARGETS}
    for part, target in TARGETS.items():
        truth_j = sum(metrics[f"true_{part}_j"] for metrics in rounds) / len(rounds)
        at_boundaries = worst(f"boundary_{part}_j", part)
        print(f"| {part} | {truth_j:.1f} | {errors[part]:+.1%} | {target:.0%} | {at_boundaries:+.1%} |")
    return int(any(abs(errors[part]) > target for part, target in TARGETS.items()))


if __name__ == "__main__":
    sys.exit(main())
