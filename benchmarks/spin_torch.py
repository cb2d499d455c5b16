"""As spin.py, in torch: its trials are forked from a template that has imported a real framework."""

from dataclasses import dataclass

from mlflow_bench import Trial, workload


@dataclass(frozen=True)
class Config:
    iterations: int = 100


@workload(steps=20, warmup=2, threads=1, sensors="none", preload=["torch"])
def spin_torch(config: Config, trial: Trial) -> None:
    import torch

    trial.use_torch()
    left, right = torch.randn(2, 128, 128)
    for _ in trial.steps():
        for _ in range(config.iterations):
            (left @ right).relu()
