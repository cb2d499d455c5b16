"""Kills, outages and full disks at seeded random moments, and what is left afterwards.

    python benchmarks/soak.py [--strikes 300] [--minutes M] [--seed 0] [--kinds workload,sweep,script,serve,bisect]

The commands and the MLflow server are forks of this process, which saves importing MLflow for each. A workload of our
own writes a witness file, so what was measured is known without the journal. For `script` and `serve`, every round that
the journal has once shown as whole must be in the store in the end.
"""

import argparse
import logging
import mmap
import os
import random
import resource
import shlex
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import Any

import psutil

ROUNDS, STEPS = 3, 5
WORKLOAD = f"""
import os, random, time
from dataclasses import dataclass
from mlflow_bench import workload

@dataclass
class Config:
    witness: str = ""
    size: int = 0

@workload(variants={{"a": {{}}, "b": {{}}}}, rounds={ROUNDS}, steps={STEPS}, warmup=0, sensors="none")
def witnessed(config: Config, trial):
    mark = random.SystemRandom().randrange(2**40)
    with open(config.witness, "a") as file:
        print(trial.variant + str(config.size), trial.round, mark, os.getpid(), file=file)
    for step in trial.steps():
        time.sleep(0.004)
        step.log(mark=mark, cost_ms=COST)
"""
SCRIPT = """
import os, sys, time
with open(sys.argv[1], "a") as file:
    print("script 0 0", os.getpid(), file=file)
def train_step():
    time.sleep(0.004)
while True:
    train_step()
"""
MOCK = Path(__file__).absolute().parents[1] / "tests/support/openai_mock.py"
# The kinds of benchmark, and what may strike a runner and a sync, with how often.
KINDS = {"workload": 3, "sweep": 2, "script": 2, "serve": 2, "bisect": 1}
DURING_RUN = {
    "kill runner": 5,
    "stop runner": 2,
    "full disk": 3,
    "kill worker": 1,
    "kill server": 2,
    "freeze server": 1,
}
DURING_SYNC = {"kill sync": 4, "kill server": 1, "freeze server": 1}
MARK = "MLFLOW_BENCH_SOAK"


def fork(work: Callable[[], object], output: int) -> psutil.Process:
    sys.stdout.flush()
    if pid := os.fork():
        return psutil.Process(pid)
    code = 70
    try:
        os.setsid()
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
        with open("server.log", "ab") as log:
            self.process = fork(self._serve, log.fileno())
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


@dataclass
class Benchmark:
    """`whole` has the steps' times of each round that the journal has shown as whole, by variant and round."""

    kind: str
    witness: Path
    layout: Any = None
    whole: dict[tuple[str, int], list[float]] = field(default_factory=dict)
    answers: list[Any] = field(default_factory=list)


class Soak:
    def __init__(self, seed: int, kinds: list[str]) -> None:
        self.chance = random.Random(seed)
        self.kinds = cycle([each for turn in range(max(KINDS.values())) for each in kinds if KINDS[each] > turn])
        self.server = Server()
        self.strikes: Counter[str] = Counter()
        self.faults: list[str] = []
        self.benchmarks: list[Benchmark] = []
        self.killed_workers: set[int] = set()
        self.lost = 0
        # A command writes to a pipe, as to a terminal, which a full disk does not stop.
        with open("commands.log", "ab") as log:
            self.terminal = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log, env={"PATH": os.defpath})
        os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{self.server.port}"

    def benchmark(self) -> None:
        """One benchmark from its start to its delivery, with whatever strikes on the way."""
        from mlflow_bench.commands.sources import all_local
        from mlflow_bench.store.destination import is_pending

        kind = next(self.kinds)
        self.benchmarks.append(this := Benchmark(kind, Path(f"witness-{len(self.benchmarks)}").absolute()))
        this.witness.touch()
        # To a search, a killed worker is a commit that does not run.
        strikes = DURING_RUN | ({"kill worker": 0} if kind == "bisect" else {})
        arguments, known = self._arguments(this), {each.folder for each in all_local()}
        while not (new := [each for each in all_local() if each.folder not in known]):
            self.command(arguments, strikes, 30)
        [this.layout] = new
        while not self._has_ended(this):
            if self.chance.random() < 0.3:
                self.command(["sync"], DURING_SYNC, 35)
            self.command(["resume", this.layout.folder.name], strikes, 30)
        while is_pending(this.layout):
            self.command(["sync"], DURING_SYNC, 45)

    def _arguments(self, this: Benchmark) -> list[str]:
        witnessed = ["repository/witnessed.py", f"--witness={this.witness}"]
        schedule = f"--schedule={self.chance.choice(['lockstep', 'sequential'])}"
        sizes = [f"--rounds={ROUNDS}", f"--steps={STEPS}", "--warmup=1", "--sensors=none"]
        if this.kind == "bisect":
            return ["bisect", "HEAD~3..HEAD", *witnessed, "--variants=a", "--metric=cost_ms", "--rounds=2"]
        if this.kind == "script":
            script = ["--script=repository/train.py", "--step_at=train:train_step", f"--args={this.witness}"]
            return ["run", "script", *script, "--vary=seed=1,2", schedule, *sizes]
        if this.kind == "serve":
            mock = shlex.join([sys.executable, "-S", str(MOCK), "--ttft-ms=2", "--port"])
            server = shlex.join(["sh", "-c", f"echo serve 0 0 $$ >> {this.witness}; exec {mock} {{port}}"])
            return ["run", "serve", f"--server_cmd={server}", "--concurrency=2", "--new_tokens=4", *sizes]
        return ["run", *witnessed, schedule, *(["--matrix=size=0,1"] if this.kind == "sweep" else [])]

    def _has_ended(self, this: Benchmark) -> bool:
        """Also check that all that was measured by the last look is still there."""
        from mlflow_bench.commands.sources import load_path

        if this.kind == "bisect":
            result = load_path(this.layout.result) if this.layout.result.exists() else None
            answers = result.bisect.answers if result and result.bisect else []
            self._expect(answers[: len(this.answers)] == this.answers, this, "an answer was lost")
            this.answers = answers
            return bool(answers) and result.status != "interrupted"
        whole = {
            (variant.title, each.round): each.series("step_ms")
            for variant in load_path(this.layout.journal).variants
            for each in variant.rounds
            if each.whole and each.status == "finished"
        }
        self._expect(all(whole.get(key) == steps for key, steps in this.whole.items()), this, "a whole round changed")
        this.whole |= whole
        return b'"event":"end","status":"finished"' in this.layout.journal.read_bytes()

    def _expect(self, holds: bool, this: Benchmark, fault: str) -> None:
        if not holds:
            self.lost += 1
            self.faults.append(f"{this.kind} {this.layout.folder.name}, {this.witness.name}: {fault}")

    def command(self, arguments: list[str], strikes: dict[str, int], span: int) -> None:
        """Strike it until it ends. Each moment is one of the next `span` requests and trials, and a little more."""
        from mlflow_bench.cli import main

        process = fork(lambda: main(arguments), self.terminal.stdin.fileno())
        struck = set()
        while _is_alive(process) and not struck & {"kill runner", "kill sync"}:
            [strike] = self.chance.choices(list(strikes), list(strikes.values()))
            moment = self._progress() + int((12 if strike == "kill worker" else span) * self.chance.random() ** 1.5)
            delay_s, outage_s = self.chance.expovariate(30), self.chance.uniform(0, 2)
            while _is_alive(process) and self._progress() < moment:
                time.sleep(0.01)
            time.sleep(delay_s)
            if _is_alive(process) and self._strike(strike, process, outage_s):
                self.strikes[strike] += 1
                struck.add(strike)
        code = process.wait(600)
        is_outage = not struck.isdisjoint({"kill server", "freeze server"})
        is_refused = code == 2 and ((is_outage and arguments == ["sync"]) or "full disk" in struck)
        if code not in (0, 1, 130, -signal.SIGKILL, -signal.SIGTERM) and not is_refused:
            time.sleep(0.1)
            said = Path("commands.log").read_text()[-2000:]
            sys.exit(f"{arguments} ended with {code} after {struck}, in {os.getcwd()}:\n{said}")

    def _strike(self, strike: str, process: psutil.Process, outage_s: float) -> bool:
        if strike in ("kill runner", "kill sync"):
            process.kill()
        elif strike == "stop runner":
            process.terminate()
        elif strike == "full disk":
            # No file can grow past this, for the runner, or for a trial's processes alone.
            room, everywhere = self.chance.choice([0, 300, 20_000]), self.chance.random() < 0.6
            with suppress(psutil.Error):
                for each in [*([process] if everywhere else []), *process.children(recursive=True)]:
                    each.rlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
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
            pids = {row[3] for row in _read(self.benchmarks[-1].witness)}
            with suppress(psutil.Error):
                for worker in runner.children(recursive=True):
                    if worker.pid in pids and _is_alive(worker):
                        worker.kill()
                        self.killed_workers.add(worker.pid)
                        return True
            time.sleep(0.005)
        return False

    def _progress(self) -> int:
        return self.server.requests[0] + self.benchmarks[-1].witness.read_bytes().count(b"\n")

    def audit(self) -> dict[str, int]:
        self.server.kill()
        self.terminal.communicate()
        with closing(sqlite3.connect("mlflow.db")) as store:

            def count(query: str) -> int:
                rows = store.execute(query).fetchall()
                self.faults += map(str, rows[:5])
                return len(rows)

            measured = sum(self._check(store, each) for each in self.benchmarks)
            [(points,)] = store.execute("SELECT count(*) FROM metrics")
            kinds = ", ".join(f"{n} {kind}" for kind, n in Counter(each.kind for each in self.benchmarks).most_common())
            print(f"{len(self.benchmarks)} benchmarks ({kinds}), {measured} rounds of a variant, {points:,} points")
            left = [each for each in psutil.process_iter() if each.pid != os.getpid() and _is_marked(each)]
            self.faults += [*(" ".join(each.cmdline()) for each in left), *os.listdir("tmp")]
            return {
                "rounds lost or measured again": self.lost,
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

    def _check(self, store: sqlite3.Connection, this: Benchmark) -> int:
        """Look in the store for every round of a benchmark, and count them."""
        from mlflow_bench.commands.sources import load_path

        if this.kind == "bisect":
            found = load_path(this.layout.result).bisect
            self._expect([each.commit for each in found.culprits] == [found.commits[2]], this, "a wrong culprit")
            self._expect(bool(_stored(store, this, "step/cost_ms")), this, "it is not in the store")
            return 0
        rows = _read(this.witness)
        was_killed = not self.killed_workers.isdisjoint(pid for *_, pid in rows)
        expected = {"workload": 2, "sweep": 4, "script": 2, "serve": 1}[this.kind] * ROUNDS
        self._expect(len(this.whole) == expected or was_killed, this, f"{len(this.whole)} rounds of {expected}")
        times = Counter(_stored(store, this, "step/time_ms"))
        for key, steps in this.whole.items():
            self._expect(len(steps) == STEPS and Counter(steps) <= times, this, f"{key} is not in the store")
        if this.kind in ("script", "serve"):
            return len(this.whole)
        last = {(variant, round): (mark, pid) for variant, round, mark, pid in rows}
        for (variant, round), (mark, pid) in last.items():
            # Once a round has begun, those before it are measured, and must never run again.
            rounds = [row[1] for row in rows if row[0] == variant]
            self._expect(rounds == sorted(rounds), this, f"{variant} went back to an earlier round")
            if pid not in self.killed_workers:
                query = "SELECT step FROM metrics WHERE key = 'step/mark' AND value = ? ORDER BY step"
                steps = [step for (step,) in store.execute(query, [mark])]
                right = steps == list(range(round * STEPS, (round + 1) * STEPS))
                self._expect(right, this, f"round {round} of {variant} has the steps {steps}")
        return len(this.whole)


def _stored(store: sqlite3.Connection, this: Benchmark, key: str) -> list[float]:
    query = (
        "SELECT metrics.value FROM metrics JOIN tags USING (run_uuid) "
        "WHERE metrics.key = ? AND tags.key = 'bench.id' AND tags.value = ?"
    )
    return [value for (value,) in store.execute(query, [key, this.layout.folder.name])]


def _make_repository() -> None:
    """Four commits, of which the third doubles the cost."""
    git = ["git", "-C", "repository", "-c", "user.name=soak", "-c", "user.email=soak@example.com"]
    os.mkdir("repository")
    Path("repository/train.py").write_text(SCRIPT)
    Path("repository/.gitignore").write_text("__pycache__\n")
    for number, cost in enumerate((1, 1, 2, 2)):
        Path("repository/witnessed.py").write_text(f"{WORKLOAD}\nCOST, COMMIT = {cost}, {number}\n")
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", f"commit {number}"]):
            subprocess.run([*git, *words], check=True)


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
    parser.add_argument("--minutes", type=float, default=float("inf"), help="begin no benchmark after this time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kinds", type=lambda text: text.split(","), default=list(KINDS))
    options = parser.parse_args()
    folder = tempfile.mkdtemp(prefix="soak-")
    os.chdir(folder)
    os.mkdir(scratch := os.path.abspath("tmp"))
    tempfile.tempdir = scratch
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        del os.environ[name]
    os.environ |= {"TMPDIR": scratch, "MLFLOW_BENCH_HOME": f"{folder}/home", "MLFLOW_BENCH_LOCKS": folder, MARK: folder}
    os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_BENCH_PATIENCE": "1", "OPENBLAS_NUM_THREADS": "1"}
    _make_repository()
    for module in ("mlflow.server.handlers", "mlflow.store.tracking.sqlalchemy_store", "scipy.stats"):
        __import__(module)
    for module in ("cli", "commands.run", "commands.resume", "commands.sync", "report.html", "report.plots"):
        __import__(f"mlflow_bench.{module}")
    began_s = time.monotonic()
    soak = Soak(options.seed, options.kinds)
    try:
        while soak.strikes.total() < options.strikes and time.monotonic() - began_s < 60 * options.minutes:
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
