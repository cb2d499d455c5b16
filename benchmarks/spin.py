"""A single-threaded CPU workload with an exact amount of work, for the other benchmarks here."""

from dataclasses import dataclass

from mlflow_bench import Trial, workload


@dataclass(frozen=True)
class Config:
    """`slow_percent` of the steps, evenly spread, do five times the work."""

    iterations: int = 50_000
    slow_percent: int = 0


def work(iterations: int) -> int:
    total = 0
    for number in range(iterations):
        total = (total + number * number) % 65_521
    return total


@workload(steps=20, warmup=2, sensors="none", preload=["json"])
def spin(config: Config, trial: Trial) -> None:
    for step in trial.steps():
        slow = step.index * config.slow_percent % 100 < config.slow_percent
        work(config.iterations * (5 if slow else 1))
