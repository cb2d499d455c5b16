"""Running the real command for a check, in a scratch folder and within one time limit, and what the check found."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mlflow_bench.programs import describe_status, last_lines
from mlflow_bench.results.model import Result

Status = Literal["passed", "failed", "skipped"]
LIMIT_S = 180
# Starting the command, ending a benchmark that is cut off, and the report take the rest.
_USABLE_S = LIMIT_S - 12
_STOP_S = 8
_HANG_S = 100
_LOADS = Path(__file__).parents[1] / "workloads" / "known" / "loads.py"


@dataclass(frozen=True)
class Finding:
    """One line of the proof. `figures` are the numbers behind `detail`."""

    name: str
    status: Status
    detail: str
    figures: dict[str, float] = field(default_factory=dict)


def judged(name: str, holds: bool, detail: str, **figures: float) -> Finding:
    return Finding(name, "passed" if holds else "failed", detail, figures)


class Failed(Exception):
    """A benchmark did not finish, and the message says why."""


class Skipped(Exception):
    """A check cannot be made here, and the message says why."""


@dataclass(frozen=True)
class Runs:
    folder: Path
    device: str = "auto"
    deadline_s: float = field(default_factory=lambda: time.monotonic() + _USABLE_S)

    def load(self, name: str, framework: str, **options: object) -> Result:
        """Run one of the workloads whose right answers are known."""
        return self.run(f"{_LOADS}:{name}", framework=framework, **options)

    def run(self, target: str, **options: object) -> Result:
        """A benchmark in which no variant failed."""
        too_late = Skipped(f"the {LIMIT_S // 60} minutes ran out; close other programs, or choose checks with --only")
        if (left_s := self.deadline_s - time.monotonic()) < 1:
            raise too_late
        own = Path(tempfile.mkdtemp(dir=self.folder))
        options = {"device": self.device, "offline": True, "timeout": _HANG_S, "output": "result.json"} | options
        # Inside `mlflow run`, MLflow's variables would name a run to log to.
        environment = {name: value for name, value in os.environ.items() if name != "MLFLOW_RUN_ID"}
        environment |= {"MLFLOW_BENCH_HOME": str(self.folder / "home"), "HF_HUB_OFFLINE": "1", "COLUMNS": "1000"}
        command = [sys.executable, "-m", "mlflow_bench", "run", target, *(f"--{k}={v}" for k, v in options.items())]
        with (
            (own / "output").open("w+b") as output,
            subprocess.Popen(command, cwd=own, env=environment, stdout=output, stderr=output) as process,
        ):
            try:
                process.wait(left_s)
            except subprocess.TimeoutExpired:
                raise too_late from None
            finally:
                _stop(process)
            if not (own / "result.json").exists():
                said = last_lines(output, 1).removeprefix("error: ")
                raise Failed(said or f"the benchmark {describe_status(process.returncode)}")
        result = Result.model_validate_json((own / "result.json").read_bytes())
        for variant in result.variants:
            if variant.status not in ("finished", "skipped"):
                raise Failed(f"{variant.name} {variant.status}: {variant.reason}")
        return result


def attempt(check: Callable[..., list[Finding]], runs: Runs, name: str, *arguments: str) -> list[Finding]:
    """A check's findings, or the one that says why it has none."""
    try:
        return check(runs, name, *arguments)
    except Skipped as reason:
        return [Finding(name, "skipped", str(reason))]
    except Failed as reason:
        return [Finding(name, "failed", str(reason))]


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_STOP_S)
    except subprocess.TimeoutExpired:
        process.kill()
