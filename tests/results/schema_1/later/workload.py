"""The workload of the stored runs in this folder. Its times are made up, so that they are the same on any machine."""

import random
from dataclasses import dataclass

from mlflow_bench import workload


@dataclass(frozen=True)
class Config:
    size: int = 1
    kernel: str = "stock"
    fused: bool = False
    noise: float = 0.01


@workload(variants={"plain": {}, "fused": {"fused": True}}, steps=2, warmup=1, rounds=3, sensors="none")
def stored(config: Config, trial):
    if config.size > 3 or config.kernel == "huge":
        raise MemoryError
    if config.kernel == "dropping":
        trial.doubt("half of the work was dropped")
    chance = random.Random(f"{trial.variant} {trial.round}")
    while trial.more():
        step = trial.begin_step()
        step.log(tokens=10 * config.size, loss=float("nan") if config.kernel == "unstable" else 2.0)
        time_ms = (100 if config.kernel == "stock" else 50) * config.size * (0.8 if config.fused else 1)
        step.end(time_ms=time_ms * chance.lognormvariate(0, config.noise))
