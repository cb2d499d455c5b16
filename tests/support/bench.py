"""Runs the real command in a scratch folder, as a user would."""

import json
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
TOY = str(Path(__file__).with_name("toy.py"))
SIZED = str(Path(__file__).with_name("sized.py"))
MADE_UP = str(Path(__file__).with_name("made_up.py"))


@dataclass
class Outcome:
    code: int
    text: str
    result: dict | None

    def variant(self, name, **case):
        [found] = [v for v in self.result["variants"] if v["name"] == name and case.items() <= v["case"].items()]
        return found

    def metrics(self, name, **case):
        return self.variant(name, **case)["metrics"]

    def comparison(self, metric, candidate=None, **case):
        [found] = [
            c
            for c in self.result["comparisons"]
            if c["metric"] == metric and candidate in (None, c["candidate"]) and case.items() <= c["case"].items()
        ]
        return found


class Started(subprocess.Popen):
    def __exit__(self, error, *rest):
        """A test that fails does not wait for a command that was made to hang."""
        if error:
            self.kill()
        super().__exit__(error, *rest)


class Bench:
    def __init__(self, folder):
        self.folder = folder
        self.uri = f"sqlite:///{folder}/mlflow.db"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
        self.env |= {
            "MLFLOW_BENCH_HOME": str(folder / "home"),
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_BENCH_LOCKS": str(folder),
            "MLFLOW_BENCH_PATIENCE": "120",  # On a busy machine, a server that works can be silent for seconds.
            "COLUMNS": "200",
        }

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def start(self, *args, env=None):
        return Started(
            [sys.executable, "-m", "mlflow_bench", *map(str, args)],
            cwd=self.folder,
            env=self.env | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def command(self, *args, env=None, code=0):
        """Any command. It must exit with `code`, and a refusal must show no traceback."""
        with self.start(*args, env=env) as process:
            text = process.communicate()[0]
        assert process.returncode == code, text
        assert code != 2 or "Traceback" not in text, text
        return Outcome(code, text, None)

    def run(self, target, *args, env=None, code=0, track=False):
        """`run`, with its result file. Only `track=True` pays for importing MLflow."""
        output = self.folder / "result.json"
        output.unlink(missing_ok=True)
        offline = [] if track else ["--offline=true"]
        outcome = self.command("run", target, f"--output={output}", *offline, *args, env=env, code=code)
        outcome.result = json.loads(output.read_text()) if output.exists() else None
        return outcome

    def client(self):
        from mlflow import MlflowClient

        return MlflowClient(self.uri)

    def runs(self, role):
        found = self.client().search_runs(["0"], f"tags.`bench.role` = '{role}'")
        return {run.info.run_name: run for run in found}

    def series(self, run_id, key):
        return sorted((point.step, point.value) for point in self.client().get_metric_history(run_id, key))

    def folders(self):
        return sorted((self.folder / "home" / "benchmarks").iterdir())

    def trace(self):
        """What the toy workload did, if it was given `--trace trace`: (variant, round, what, pid)."""
        path = self.folder / "trace"
        rows = [line.split("|") for line in path.read_text().split("\n")[:-1]] if path.exists() else []
        return [(variant, int(round), what, int(pid)) for variant, round, what, pid in rows]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
