"""Kills and outages at seeded random moments, and what is left afterwards.

    python benchmarks/soak.py [--strikes 300] [--seed 0]

The commands and the MLflow server are forks of this process, which saves importing MLflow for each. The workload
writes a witness file of its own, so what was measured is known without the journal.
"""

import argparse
import logging
import mmap
import os
import random
import shutil
import signal
import socket
import sqlite3
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

ROUNDS, STEPS = 4, 5
WORKLOAD = f"""
import os, random, time
from dataclasses import dataclass
from mlflow_bench import workload

@dataclass
class Config:
    witness: str = ""

@workload(variants={{"a": {{}}, "b": {{}}}}, rounds={ROUNDS}, steps={STEPS}, warmup=0, sensors="none")
def witnessed(config: Config, trial):
    mark = random.SystemRandom().randrange(2**40)
    with open(config.witness, "a") as file:
        print(trial.variant, trial.round, mark, os.getpid(), file=file)
    for step in trial.steps():
        time.sleep(0.004)
        step.log(mark=mark)
"""
# What may strike a runner, and a sync, with how often.
DURING_RUN = {"kill runner": 5, "stop runner": 2, "kill worker": 1, "kill server": 2, "freeze server": 1}
DURING_SYNC = {"kill sync": 4, "kill server": 1, "freeze server": 1}
MARK = "MLFLOW_BENCH_SOAK"


def fork(work: Callable[[], object], log: str) -> psutil.Process:
    sys.stdout.flush()
    if pid := os.fork():
        return psutil.Process(pid)
    code = 70
    try:
        os.setsid()
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1), os.dup2(output, 2)
        work()
    except SystemExit as exit:
        code = exit.code
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(code)


class Server:
    """MLflow's own application on SQLite, with proxied artifacts. It counts its requests in shared memory."""

    def __init__(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.requests = memoryview(mmap.mmap(-1, 8)).cast("q")
        self.start()

    def start(self) -> None:
        self.process = fork(self._serve, "server.log")
        while self.process.status() != psutil.STATUS_ZOMBIE:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.02)
        sys.exit(Path("server.log").read_text())

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def _serve(self) -> None:
        from mlflow.server import app, constants, handlers
        from werkzeug.serving import make_server

        def counting(environ: dict[str, Any], respond: Any) -> Any:
            self.requests[0] += 1
            return app(environ, respond)

        tempfile.tempdir = os.getcwd()  # What a killed server leaves is not ours to answer for.
        uri = os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = f"sqlite:///{os.getcwd()}/mlflow.db"
        os.environ[constants.SERVE_ARTIFACTS_ENV_VAR] = "true"
        os.environ[constants.ARTIFACTS_DESTINATION_ENV_VAR] = os.path.abspath("artifacts")
        handlers.initialize_backend_stores(uri, uri, "mlflow-artifacts:/")
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        make_server("127.0.0.1", self.port, counting, threaded=True).serve_forever()


class Soak:
    def __init__(self, seed: int) -> None:
        self.chance = random.Random(seed)
        self.server = Server()
        self.strikes: Counter[str] = Counter()
        self.faults: list[str] = []
        self.witnesses: list[Path] = []
        self.killed_workers: set[int] = set()
        os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{self.server.port}"

    def benchmark(self) -> None:
        """One benchmark from its start to its delivery, with whatever strikes on the way."""
        from mlflow_bench.commands.sources import all_local
        from mlflow_bench.store.destination import is_pending

        self.witnesses.append(witness := Path(f"witness-{len(self.witnesses)}").absolute())
        witness.touch()
        schedule = self.chance.choice(["lockstep", "sequential"])
        known = len(all_local())
        while len(all_local()) == known:
            self.command(["run", "witnessed.py", f"--witness={witness}", f"--schedule={schedule}"], DURING_RUN, 40)
        layout = max(all_local(), key=lambda each: each.journal.stat().st_mtime_ns)
        while b'"event":"end","status":"finished"' not in layout.journal.read_bytes():
            if self.chance.random() < 0.3:
                self.command(["sync"], DURING_SYNC, 35)
            self.command(["resume", layout.folder.name], DURING_RUN, 40)
        while is_pending(layout):
            self.command(["sync"], DURING_SYNC, 45)

    def command(self, arguments: list[str], strikes: dict[str, int], span: int) -> None:
        """The moment is one of the next `span` requests and trials, and a little more. Early ones are cheaper."""
        from mlflow_bench.cli import main

        [strike] = self.chance.choices(list(strikes), list(strikes.values()))
        if strike == "kill worker":
            span = 12
        moment = self._progress() + int(span * self.chance.random() ** 1.5)
        delay_s, outage_s = self.chance.expovariate(30), self.chance.uniform(0, 2)
        process = fork(lambda: main(arguments), "commands.log")
        while _is_alive(process) and self._progress() < moment:
            time.sleep(0.003)
        time.sleep(delay_s)
        struck = _is_alive(process) and self._strike(strike, process, outage_s)
        self.strikes[strike] += struck
        code = process.wait(600)
        is_outage = struck and "server" in strike
        stays_pending = code == 2 and is_outage and arguments == ["sync"]
        if code not in (0, 1, 130, -signal.SIGKILL, -signal.SIGTERM) and not stays_pending:
            said = Path("commands.log").read_text()[-2000:]
            sys.exit(f"{arguments} ended with {code} after `{strike}`, in {os.getcwd()}:\n{said}")

    def _strike(self, strike: str, process: psutil.Process, outage_s: float) -> bool:
        if strike in ("kill runner", "kill sync"):
            process.kill()
        elif strike == "stop runner":
            process.terminate()
        elif strike == "kill server":
            self.server.kill()
            time.sleep(outage_s / 2)
            self.server.start()
        elif strike == "freeze server":
            self.server.process.suspend()
            time.sleep(outage_s)
            self.server.process.resume()
        else:
            return self._kill_worker(process)
        return True

    def _kill_worker(self, runner: psutil.Process) -> bool:
        while _is_alive(runner):
            pids = {row[3] for row in _read(self.witnesses[-1])}
            with suppress(psutil.Error):
                for worker in runner.children(recursive=True):
                    if worker.pid in pids and _is_alive(worker):
                        worker.kill()
                        self.killed_workers.add(worker.pid)
                        return True
            time.sleep(0.005)
        return False

    def _progress(self) -> int:
        return self.server.requests[0] + self.witnesses[-1].read_bytes().count(b"\n")

    def audit(self) -> dict[str, int]:
        self.server.kill()
        with closing(sqlite3.connect("mlflow.db")) as store:

            def count(query: str) -> int:
                rows = store.execute(query).fetchall()
                self.faults += map(str, rows[:5])
                return len(rows)

            measured, lost = self._rounds(store)
            [(points,)] = store.execute("SELECT count(*) FROM metrics")
            print(f"{len(self.witnesses)} benchmarks, {measured} measured rounds of a variant, {points:,} points")
            left = [each for each in psutil.process_iter() if each.pid != os.getpid() and _is_marked(each)]
            self.faults += [*(" ".join(each.cmdline()) for each in left), *os.listdir("tmp")]
            return {
                "rounds lost or measured again": lost,
                "points doubled": count("SELECT run_uuid, key, step FROM metrics GROUP BY 1, 2, 3 HAVING count(*) > 1"),
                "runs doubled": count(
                    "SELECT value, name FROM runs JOIN tags USING (run_uuid) "
                    "WHERE key = 'bench.id' AND lifecycle_stage = 'active' GROUP BY 1, 2 HAVING count(*) > 1"
                ),
                "runs left RUNNING": count(
                    "SELECT run_uuid, name FROM runs WHERE status = 'RUNNING' AND lifecycle_stage = 'active'"
                ),
                "processes left": len(left),
                "temporary folders left": len(os.listdir("tmp")),
                "tracebacks": Path("commands.log").read_text().count("Traceback"),
            }

    def _rounds(self, store: sqlite3.Connection) -> tuple[int, int]:
        """Each round must be in the store as its last trial measured it, unless that variant's worker was killed."""
        measured = lost = 0
        for witness in self.witnesses:
            rows = _read(witness)
            # Once a round has begun, those before it are measured, and must never run again.
            lost += sum(after[1] < before[1] for before, after in pairwise(rows))
            last = {(variant, round): (mark, pid) for variant, round, mark, pid in rows}
            for variant in "ab":
                for round in range(ROUNDS):
                    mark, pid = last.get((variant, round), (None, None))
                    if pid in self.killed_workers and (variant, round + 1) not in last:
                        break
                    query = "SELECT step FROM metrics WHERE key = 'step/mark' AND value = ? ORDER BY step"
                    steps = [step for (step,) in store.execute(query, [mark])]
                    measured += 1
                    if steps != list(range(round * STEPS, (round + 1) * STEPS)):
                        lost += 1
                        self.faults.append(f"{witness.name}: round {round} of {variant} has the steps {steps}")
        return measured, lost


def _read(witness: Path) -> list[tuple[str, int, int, int]]:
    return [(row[0], *map(int, row[1:])) for row in map(str.split, witness.read_text().split("\n")[:-1])]


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _is_marked(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.environ().get(MARK) == os.environ[MARK]
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strikes", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder = tempfile.mkdtemp(prefix="soak-")
    os.chdir(folder)
    os.mkdir(scratch := os.path.abspath("tmp"))
    tempfile.tempdir = scratch
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        del os.environ[name]
    os.environ |= {"TMPDIR": scratch, "MLFLOW_BENCH_HOME": f"{folder}/home", "MLFLOW_BENCH_LOCKS": folder, MARK: folder}
    os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_BENCH_PATIENCE": "1", "OPENBLAS_NUM_THREADS": "1"}
    Path("witnessed.py").write_text(WORKLOAD)
    for module in ("mlflow.server.handlers", "mlflow.store.tracking.sqlalchemy_store", "scipy.stats"):
        __import__(module)
    for module in ("cli", "commands.run", "commands.resume", "commands.sync", "report.html", "report.plots"):
        __import__(f"mlflow_bench.{module}")
    began_s = time.monotonic()
    soak = Soak(options.seed)
    try:
        while soak.strikes.total() < options.strikes:
            soak.benchmark()
            print(f"{soak.strikes.total()} strikes in {time.monotonic() - began_s:.0f} s", file=sys.stderr)
        time.sleep(2)  # For the last runner's guardian.
        found = soak.audit()
    finally:
        with suppress(psutil.Error):
            soak.server.kill()
    print(
        f"{soak.strikes.total()} strikes:", ", ".join(f"{count} {name}" for name, count in soak.strikes.most_common())
    )
    print(*(f"{name}: {count}" for name, count in found.items()), *soak.faults, sep="\n")
    if any(found.values()):
        sys.exit(f"FAILED; the evidence is in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
