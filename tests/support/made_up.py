"""A workload whose step times are made up, with seeded noise, so that they are the same on any machine."""

import math
import os
import random
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from mlflow_bench import Metric, Trial, workload


@dataclass(frozen=True)
class Config:
    """The machine slows by `drift` with each trial. The trial that `stop_at` names kills the runner, once."""

    ms: float = 100.0
    noise: float = 0.0
    swing: float = 0.0
    drift: float = 0.0
    stop_at: str = ""


@workload(
    steps=1,
    warmup=0,
    sensors="none",
    schedule="sequential",
    preload=["json"],
    metrics={"peak_memory_mib": Metric(headline=False)},
)
def made_up(config: Config, trial: Trial) -> None:
    which = f"{config.ms:g} {trial.round}"
    with open("trials", "a+") as file:
        file.seek(0)
        slowness = (1 + config.drift) ** len(file.readlines())
        print(which, file=file)
    if which == config.stop_at and not Path("stopped").exists():
        Path("stopped").touch()
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)
    log = random.Random(which).gauss(0, config.noise) + config.swing * (-1) ** (trial.round + int(config.ms))
    trial.begin_step().end(config.ms * slowness * math.exp(log))
