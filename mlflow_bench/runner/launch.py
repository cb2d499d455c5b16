"""Starting a worker from scratch, alone or under torchrun."""

import os
import subprocess
import sys
from pathlib import Path

import psutil

from mlflow_bench.errors import Refusal
from mlflow_bench.plan.model import VariantPlan
from mlflow_bench.record.settings import Settings, TrialSettings
from mlflow_bench.runner import guardian
from mlflow_bench.worker.channel import BOOT, Link

_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_OURS = ("MLFLOW_RUN_ID", "MLFLOW_BENCH_PARENT", "MLFLOW_BENCH_PYTHON", "MLFLOW_BENCH_CWD", "MLFLOW_BENCH_CHECKOUT")


def spawn(command: list[str], env: dict[str, str], link: Link, mark: str) -> subprocess.Popen[bytes]:
    """If it cannot be started, the link is closed."""
    try:
        with (link.folder / "output").open("ab") as file:
            return subprocess.Popen(
                command,
                env=env | {guardian.MARK: mark},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
    except OSError as error:
        link.close()
        raise Refusal(f"cannot start a worker: {error}; check the python setting") from None


def command(trial: TrialSettings, common: Settings, folder: Path, world_size: int) -> list[str]:
    python = trial.python or sys.executable
    if world_size == 1:
        return [python, BOOT, str(folder)]
    where = ["--standalone", "--local-addr=127.0.0.1"]
    if common.nnodes > 1:
        where = [
            f"--nnodes={common.nnodes}",
            f"--node-rank={common.node_rank}",
            f"--master-addr={common.master_addr}",
            f"--master-port={common.master_port}",
        ]
    return [python, "-m", "torch.distributed.run", *where, f"--nproc-per-node={trial.nproc}", BOOT, str(folder)]


def environment(variant: VariantPlan, common: Settings, world_size: int) -> dict[str, str]:
    trial = variant.settings
    env = {name: value for name, value in os.environ.items() if name not in _OURS}
    env["PYTHONUNBUFFERED"] = "1"
    if trial.python:
        # As if that environment were active: libraries start its tools (ninja, mpirun) by name.
        env["PATH"] = os.pathsep.join([os.path.dirname(trial.python), env.get("PATH", os.defpath)])
    threads = trial.threads
    if world_size > 1:
        if common.nnodes == 1:
            env.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        if not threads and "OMP_NUM_THREADS" not in env | variant.environment:
            usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
            threads = max(1, usable // trial.nproc)
    return env | dict.fromkeys(_THREADS if threads else (), str(threads)) | variant.environment
