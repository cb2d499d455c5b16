"""Talking to Slurm. Jobs go by their names, which are in the journal before they are submitted."""

import io
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from mlflow_bench.cluster.config import SlurmConfig
from mlflow_bench.errors import Refusal
from mlflow_bench.programs import last_lines, read_ends

_JOB = str(Path(__file__).parents[1] / "job.py")
_PATIENCE_S = 90
_OVER = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
_VARIABLE_NAMES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "no_requeue": "REQUEUE", "array": "ARRAY_INX"}
_KEPT_INSIDE_A_JOB = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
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


class SlurmError(Refusal):
    """Slurm is away, or said no."""


@dataclass(frozen=True)
class Queued:
    """`where` is the nodes of a job that runs, or why it waits."""

    id: str
    state: str
    where: str

    @property
    def is_over(self) -> bool:
        return self.state in _OVER


def require_slurm(folder: Path) -> None:
    """`folder` is where the jobs are to write."""
    for program in ("sbatch", "srun", "squeue", "scancel"):
        if not shutil.which(program):
            raise _missing(program)
    if not find_spec("submitit"):
        raise SlurmError(f"Slurm needs submitit, which {sys.executable} lacks; install with: pip install submitit")
    if not str(folder).isprintable() or set(str(folder)) & set("%\\"):
        raise SlurmError(f"Slurm would misread the % or \\ in {str(folder)!r}; set MLFLOW_BENCH_HOME to another folder")


def submit(config: SlurmConfig, name: str, nodes: int, logs: Path, arguments: list[str]) -> None:
    """Start `job.py` with these arguments on each node."""
    import submitit
    from submitit.core.utils import FailedSubmissionError, UncompletedJobError

    # submitit would have Slurm signal every process before the time limit. URG, to the shell alone, does nothing.
    options = config.options | {"exclusive": True, "no_requeue": True, "signal": "B:URG@0"}
    try:
        executor = submitit.SlurmExecutor(logs)
        executor.update_parameters(
            job_name=name,
            nodes=nodes,
            ntasks_per_node=1,
            time=None,
            wckey=None,
            stderr_to_stdout=True,
            setup=["set -e", *config.setup],
            srun_args=["--cpu-bind=none", "--kill-on-bad-exit=1"],
            additional_parameters=options,
        )
        with _without_overrides([*options, "job_name", "output", "array", "wait"]), redirect_stderr(io.StringIO()):
            # The job replaces submitit's process, whose signal handlers would ignore a cancellation.
            executor.submit(os.execv, sys.executable, [sys.executable, _JOB, *arguments])
    except (UncompletedJobError, FailedSubmissionError) as error:
        said = _words(str(error))
        fix = f"correct {config.path}{' (`sinfo` lists the partitions)' if 'partition' in said else ''}"
        if re.search("contact|configuration source|timed out", said):
            fix = "check that Slurm is up"
        raise SlurmError(f"sbatch rejected the job: {said}; {fix}") from None
    except OSError as error:
        raise SlurmError(f"cannot submit from {logs}: {error.strerror}; free some space, and try again") from None


def look_up(names: Collection[str]) -> dict[str, Queued]:
    """By name. Slurm forgets a job some minutes after its end."""
    if not names:
        return {}
    listed = _ask("squeue", "--noheader", "--all", "--states=all", f"--name={','.join(names)}", "--format=%j|%i|%T|%R")
    rows = (line.strip().split("|", 3) for line in listed.splitlines())
    return {row[0]: Queued(*row[1:]) for row in rows if len(row) == 4}


def cancel(ids: Collection[str]) -> None:
    _ask("scancel", "--quiet", *ids)


def place_in_job() -> tuple[int, str]:
    """This node's rank, and the first node's address. Its name in Slurm need not be one that resolves."""
    import submitit

    job = submitit.JobEnvironment()
    found = re.search(r"\bNodeAddr=(\S+)", _ask("scontrol", "show", "node", job.hostnames[0]))
    return job.node, found[1] if found else job.hostnames[0]


def _ask(program: str, *arguments: str) -> str:
    # A user's SQUEUE_PARTITION would hide a running job, which would then pass for one that is over.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            [program, *arguments],
            env=env,
            capture_output=True,
            errors="replace",
            timeout=_PATIENCE_S,
            start_new_session=True,  # Out of Ctrl-C's reach.
        )
    except FileNotFoundError:
        raise _missing(program) from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{program} does not answer; check that Slurm is up") from None
    if done.returncode:
        raise SlurmError(f"{program} failed: {_words(done.stderr)}; check that Slurm is up")
    return done.stdout


@contextmanager
def _without_overrides(options: list[str]) -> Iterator[None]:
    """sbatch lets its variables outrank a script's options, and srun takes those of a job around us for its own."""
    names = {f"SBATCH_{_VARIABLE_NAMES.get(option, option.upper())}" for option in options}
    if "SLURM_JOB_ID" in os.environ:
        names |= {name for name in os.environ if name.startswith("SLURM_") and name not in _KEPT_INSIDE_A_JOB}
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _missing(program: str) -> SlurmError:
    return SlurmError(
        f"Slurm's {program} is not on PATH; run this on the cluster's login node, or load its Slurm module"
    )


def _words(stderr: str) -> str:
    return "; ".join(re.sub(r"^\w+: (error: )?", "", line) for line in stderr.strip().splitlines())[:500]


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
