"""Runs one trial of the workload `script` in a fork that has torch imported, on a clock that the script moves.

A script calls `spend(ms)`, so a test knows each stage's time exactly, however busy the machine is.
"""

import builtins
import multiprocessing
import os
import textwrap
from concurrent.futures import ProcessPoolExecutor

from mlflow_bench import Refusal
from mlflow_bench.worker import step
from mlflow_bench.workloads.script import script
from mlflow_bench.workloads.script.config import Config
from tests.support.generation import SETTINGS, Record
from tests.support.worker import make_trial


def run_script(folder, source, warmup=1, steps=3, **params):
    """The trial's record. A refusal is raised here."""
    if source:
        (folder / "train.py").write_text("\n".join(map(textwrap.dedent, source)))
        params["script"] = "train.py"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_trial, folder, SETTINGS | {"warmup": warmup, "steps": steps}, params).result()


class _Left(BaseException):
    pass


def _leave(problem):
    raise problem or _Left


def _trial(folder, settings, params):
    spent_ms = []
    builtins.spend = spent_ms.append
    step.perf_counter_ns = lambda: round(1e6 * sum(spent_ms))
    os.chdir(folder)
    with open("output", "ab") as output:
        os.dup2(output.fileno(), 2)
    record, profile = Record(), params.pop("profile", False)
    try:
        script(Config(**params), make_trial(record, settings, folder, profile=profile, leave=_leave))
    except _Left:
        pass
    except Refusal as refusal:
        raise Refusal(str(refusal)) from None  # Its subclasses cannot be pickled.
    return record
