"""What the benchmarks of the harness share: a store and a home of their own, and the command."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

COMMAND = [sys.executable, "-m", "mlflow_bench"]


@contextmanager
def scratch() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ |= {"MLFLOW_BENCH_HOME": folder, "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        yield


def run(target: str, *options: str) -> dict:
    """The first variant of the result."""
    done = subprocess.run([*COMMAND, "run", target, "--output=r.json", *options], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return json.loads(Path("r.json").read_text())["variants"][0]


def timed(work: Callable[..., object], *arguments: object) -> tuple[float, object]:
    """Its wall time in seconds, and its value."""
    start_s = time.perf_counter()
    value = work(*arguments)
    return time.perf_counter() - start_s, value


def ratio(baseline: list[float], candidate: list[float], target: float | None = None) -> str:
    from mlflow_bench.analysis.intervals import paired

    estimate = paired(baseline, candidate)
    text = "{:.3f} ({:.3f} to {:.3f})".format(estimate.ratio, *estimate.interval)
    return f"{text}; target at most {target}: {'met' if estimate.ratio <= target else 'MISSED'}" if target else text
