"""Any program: a step is one run of it, from its start to its exit."""

from __future__ import annotations

import os
import shutil
import subprocess
from contextlib import nullcontext
from typing import IO

from mlflow_bench import Case, Metric, ProgramError, Refusal, Step, Trial, workload
from mlflow_bench.workloads.command.config import Config
from mlflow_bench.workloads.command.reading import WARM_CACHE, LoadTool, Reader
from mlflow_bench.workloads.shared.gpus import Cards
from mlflow_bench.workloads.shared.programs import at_commit, check_threads, isolate_mlflow, variables


def prepare(case: Case[Config]) -> None:
    for variant in case.variants:
        config = variant.config
        check_threads(variant, config.env)
        variant.build(config.build)
        program = at_commit(variant, config.words())[0]
        if not shutil.which(program, path=variables(config.env).get("PATH")):
            if "=" in program:
                raise Refusal(f"cmd begins with the variable {program.partition('=')[0]}; set variables with env")
            if os.path.isfile(program):
                raise Refusal(
                    f"{program} cannot be run; write it as ./{os.path.basename(program)}, and make it executable"
                )
            raise Refusal(f"there is no program {program}; check its path, or PATH. At a git_ref, make it with build")


@workload(
    prepare=prepare,
    environment=lambda config: variables(config.env),
    user_code=Config.code,
    passthrough="cmd",
    placeholders=("cmd", "env"),
    metrics={"error_percent": Metric(better="lower", headline=True)},
    steps=3,
    warmup=1,
)
def command(config: Config, trial: Trial) -> None:
    """Any program, or another benchmark tool, run from start to end."""
    isolate_mlflow(trial, config.env)
    if "PYTHONUNBUFFERED" not in variables(config.env):
        os.environ.pop("PYTHONUNBUFFERED", None)  # The harness sets it, and it slows a program that prints much.
    cards, words = Cards(trial), at_commit(trial, config.words())
    tool = LoadTool(config)
    reader = None if config.reads == "none" else Reader(config, trial, tool)

    while trial.more():
        with trial.open_log("stdout") as stdout, trial.open_log("stderr") as stderr:
            # Results are looked for inside the step. Outside it, another variant may be writing the same file.
            step = trial.begin_step()
            with step.untimed():
                added = tool.added_arguments()
                if reader:
                    reader.before_run()
            with cards.watch() if step.phase == "warmup" else nullcontext():
                status = _run(step, words + added, stdout, stderr)
            with step.untimed():
                if status:
                    raise ProgramError(words[0], stderr if stderr.seek(0, os.SEEK_END) else stdout, status)
                if reader:
                    reader.read(stdout, keep=step.measured)
            step.end()
    if reader:
        reader.record()
    if tool.sends_prompts and tool.repeats_prompts:
        trial.doubt(WARM_CACHE)


def _run(step: Step, words: list[str], stdout: IO[bytes], stderr: IO[bytes]) -> int:
    try:
        process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
    except OSError as error:
        raise Refusal(f"cannot start {words[0]}: {error.strerror}; a script needs a #! line that exists") from None
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    step.record_child(usage)
    return process.returncode
