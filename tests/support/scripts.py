"""Runs a user's own script in a `Bench`'s scratch folder."""

import subprocess
import sys

from mlflow_bench import BenchmarkResult


def python(bench, *args, env=None, code=0):
    """Its output. It must exit with `code`."""
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=bench.folder,
        env=bench.env | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=400,
    )
    assert done.returncode == code, done.stdout
    return done.stdout


def local_results(bench):
    """Oldest first."""
    folders = (bench.folder / "home" / "benchmarks").iterdir()
    return sorted(map(BenchmarkResult.load, folders), key=lambda each: each.started_at)
