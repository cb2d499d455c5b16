"""A single-threaded CPU workload with an exact amount of work, for the other benchmarks here."""

from dataclasses import dataclass

from mlflow_bench import Trial, workload


@dataclass(frozen=True)
class Config:
    iterations: int = 50_000


def work(iterations: int) -> int:
    total = 0
    for number in range(iterations):
        total = (total + number * number) % 65_521
    return total


@workload(steps=20, warmup=2, rounds=6, sensors="none", preload=["json"])
def spin(config: Config, trial: Trial) -> None:
    for _ in trial.steps():
        work(config.iterations)
