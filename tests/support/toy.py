"""A workload of known duration and allocation, with faults on request. It imports no framework."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Literal

from mlflow_bench import Trial, param, workload


@dataclass(frozen=True)
class Config:
    """`fault` strikes at the step `fault_at`. `trace` is a file that gets a line for all that happens."""

    sleep_ms: float = param(2.0, "how long a step sleeps", minimum=0)
    hold_mib: int = 0
    warmup_mib: int = 0
    warmup_ms: float = 0.0
    child_mib: int = 0
    loss_scale: float = 1.0
    fault: Literal["none", "raise", "segfault", "kill", "memory", "hang", "nan", "break", "skip", "exit"] = "none"
    fault_at: int = 2
    trace: str | None = None
    note: str = ""

    def __post_init__(self):
        if self.note == "impossible":
            raise ValueError("note cannot be impossible; choose another")


def resident(mib):
    return b"\1" * (mib * 2**20)


def strike(fault, trial):
    if fault == "raise":
        raise RuntimeError("the toy broke")
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "memory":
        bytearray(2**60)
    if fault == "hang":
        time.sleep(3600)
    if fault == "skip":
        trial.skip("not on this machine")
    if fault == "exit":
        os._exit(0)


@workload(variants={"a": {}, "b": {}}, steps=3, warmup=1, rounds=2)
def toy(config: Config, trial: Trial) -> None:
    """Sleeps."""

    def trace(what):
        if config.trace:
            with open(config.trace, "a") as file:
                print(trial.variant, trial.round, what, os.getpid(), sep="|", file=file)

    trace("start")
    print(f"output of {trial.variant}: {config.note}")
    held = resident(config.hold_mib)
    if config.child_mib:
        code = f"import time; x = b'1' * ({config.child_mib} * 2**20); print(flush=True); time.sleep(3600)"
        child = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, start_new_session=True)
        child.stdout.readline()
        trace(f"child {child.pid}")
    for step in trial.steps():
        with step.untimed():
            trace(f"{step.phase} {step.index}")
        if step.phase == "warmup":
            resident(config.warmup_mib)
            time.sleep(config.warmup_ms / 1000)
        if step.index == config.fault_at:
            strike(config.fault, trial)
            if config.fault == "break":
                break
        with step.stage("nap"):
            time.sleep(config.sleep_ms / 1000)
        broken = config.fault == "nan" and step.index >= config.fault_at
        step.log(
            tokens=10, loss=float(("inf", "nan")[step.index % 2]) if broken else config.loss_scale / (1 + step.index)
        )
    del held
