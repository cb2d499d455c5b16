"""Why a job ended before its case was done."""

import re
from contextlib import suppress
from pathlib import Path

from mlflow_bench.cluster.slurm import Queued
from mlflow_bench.programs import last_lines, read_ends

_TAIL_BYTES = 2**14
_WORDS = {
    "CANCELLED": "was cancelled",
    "PREEMPTED": "was pre-empted",
    "TIMEOUT": "ran out of time",
    "DEADLINE": "missed its deadline",
    "NODE_FAIL": "lost its node",
    "BOOT_FAIL": "lost its node",
    "OUT_OF_MEMORY": "ran out of memory",
    "FAILED": "failed",
    "COMPLETED": "was stopped",
    "UNKNOWN": "is no longer known to Slurm",
}
_LOGGED_CAUSES = {"TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED", "NODE FAILURE": "NODE_FAIL"}


def explain(queued: Queued | None, logs: Path) -> tuple[str, str]:
    """Slurm's state, and a sentence. For a job that Slurm has forgotten, they come from what it wrote in the log."""
    text = "\n".join(_tail(path) for path in sorted(logs.glob("*_log.out")))
    refusals = re.findall(r"^error: (.+)", text, re.MULTILINE)
    state = queued.state if queued else "FAILED" if refusals else "UNKNOWN"
    if queued is None and (notice := re.search(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT (.*)", text)):
        state = next((each for cause, each in _LOGGED_CAUSES.items() if cause in notice[1]), "CANCELLED")
    ids = [queued.id] if queued else [path.name.partition("_")[0] for path in logs.glob("*_submission.sh")]
    sentence = f"{f'Slurm job {ids[0]}' if ids else 'its Slurm job'} {_WORDS[state]}"
    if state == "FAILED":
        if refusals:
            sentence += f": {refusals[0]}"
        elif own := [line for line in text.splitlines() if line.strip() and not line.startswith(("srun:", "slurm"))]:
            sentence += f": {last_lines(own[-1])} (its log is in {logs})"
        else:
            sentence += " without a log; set MLFLOW_BENCH_HOME to a folder that the nodes share"
    return state, sentence


def _tail(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        return read_ends(file, 0, _TAIL_BYTES)
    return ""
